"""Shares out the blocks of an upload or a restore among the nodes of one filesystem."""
