"""What runs on one rank, whoever calls it.

`executable.py` compiles the rank's program with the Numba back end. `slab.py` holds the rank's part of an
array between launches. `channels.py` turns exchange plans into MPI requests, on `world.py`'s communicator.
"""
