"""Reads and changes what is committed: the pointer, the mirrored keys and the heartbeat."""
