"""Decides which checkpoints to keep, and deletes the others."""
