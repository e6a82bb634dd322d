"""Finds the instants between two saves: which checkpoints and small files move together, and when all have. No I/O."""
