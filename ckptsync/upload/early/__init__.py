"""Sends a large file while the trainer is still writing it."""
