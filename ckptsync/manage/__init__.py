"""Whole runs, from outside their writers: finding, measuring, copying and deleting them."""
