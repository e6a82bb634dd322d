"""Syncs a training run's directory to object storage, one whole checkpoint at a time."""
