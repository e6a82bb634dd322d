"""A deterministic simulation of the production code: its clock, disks, store and trainers are stood in for."""
