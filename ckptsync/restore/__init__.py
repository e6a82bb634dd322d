"""Reads checkpoints back, verified."""
