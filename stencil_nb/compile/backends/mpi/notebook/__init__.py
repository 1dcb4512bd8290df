"""Ranks as a device: a notebook drives them through ipyparallel."""
