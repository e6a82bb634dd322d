"""Whether a checkpoint's numbers are still finite. Only `scan` imports NumPy, and only those who scan import that."""
