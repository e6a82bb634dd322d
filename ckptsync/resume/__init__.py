"""Takes a run over, and makes its directory ready for the trainer."""
