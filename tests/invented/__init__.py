"""Trainers that are scripted, or invented from a seed, beside the production writer on a disk and a bucket in memory."""
