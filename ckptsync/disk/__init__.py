"""Reads and watches the local disk: files, scans and events."""
