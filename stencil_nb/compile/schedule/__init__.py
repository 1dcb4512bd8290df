"""Scheduling: in which order, and on which thread, the elements of a program are computed.

No schedule changes a result. `cpu/` schedules for threads with caches, and `gpu/` for a grid of GPU threads.
`obstacles.py` has the rules of fusion that the two share. `bounds.py` finds the halos of ranks and of a GPU's
tiles, as `regions.py`'s sets of elements.
"""
