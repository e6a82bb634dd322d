"""Several nodes, each with its own disk, and one commit. The store is all that they share."""
