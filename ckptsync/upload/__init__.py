"""Gets one save stored: queue, pin, upload, commit."""
