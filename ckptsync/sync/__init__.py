"""The watch loop: scan, commit, mirror, check, drain."""
