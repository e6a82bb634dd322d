"""The Python API. Import its names from `ckptsync` itself."""
