"""Pins, the queue, worker processes and hashing: how bytes get from the disk to the store and back."""
