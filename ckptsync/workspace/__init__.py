"""One run directory and its state: what is on disk, and which of it is already stored."""
