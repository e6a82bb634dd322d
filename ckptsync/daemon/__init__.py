"""Wires one process to this machine: the lock, workers, events, signals and the metrics port."""
