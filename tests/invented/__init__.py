"""Trainers that are scripted, or invented from a seed, beside the production writer, all in memory."""
