"""Moves blocks between the disk and a store, in worker processes, and retries."""
