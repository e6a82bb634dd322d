"""What is in the bucket, and the order in which it may change: pointer, manifests, epochs, commit, publish, restore."""
