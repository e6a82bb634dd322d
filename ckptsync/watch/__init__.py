"""Events and scans: what is on disk."""
