"""What runs on one rank, whoever calls it.

`executable.py` compiles the rank's program with the Numba back end, or hands it to `../gpu/`.
`local_array.py` holds the rank's part of an array between launches, and `residence.py` its copy on a GPU.
`channels.py` turns exchange plans into MPI requests for compiled code, and
`transfers.py` has the messages that Python sends. Both use `world.py`'s communicator, as does `heartbeat.py`,
which notices a rank that is lost.
"""
