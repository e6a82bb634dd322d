"""The kill campaign: real processes on MinIO, killed at random instants, with a verified restore after each kill."""
