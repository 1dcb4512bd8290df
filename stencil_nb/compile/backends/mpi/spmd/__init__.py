"""Ranks as the callers: a script that every rank runs under `mpiexec`."""
