"""Domain decomposition: make from one program a program for each MPI rank. Nothing here needs MPI.

A large array is *split*: up to three of its axes are *cut*, and a rank *owns* one *block*. A *plane* is the
part of an array at one index of an axis. The rank also holds a *halo*: copies of other ranks' elements that
its statements read. A small array is *replicated*, so every rank has all of it. Along one cut axis:

    planes of u    0 1 2 3 4 5 6 7 8 9 10 11
    rank 0         # # # # .                       # owned
    rank 1               . # # # # .               . halo, for u[1:-1] = u[2:] + u[:-2]
    rank 2                       . # # #  #

The program says what to compute, `distribution.py` who owns what, and the halo depth when to exchange. All
messages are derived from those three. `decomposition.py` runs the stages in this order:

1. `partition.py` chooses the distribution of each array, with advice from `products.py` and
   `numpy_arrays.py`. If none will do, it tries again after `transposes.py`.
2. `collectives.py` rewrites reductions and run-time indexing as allreduces. Halos can serve all other reads.
   `merge_allreduces.py` lets them share messages, and `epilogue.py` puts off those that only feed logs.
3. `halo_depth.py` chooses how many iterations each loop takes between two halo exchanges.
4. `halo_inference.py` finds what one rank computes and receives, and so the rank's `local_layout.py`.
5. `exchange_plan.py` describes each message as a list of boxes. The ranks swap their receive sets first.
6. `localise.py` rewrites the statements for the rank's own buffers.

Stages 1 to 3 give the same result on every rank. The end product is ordinary IR with `Communicate`
statements, so fusion and temporal blocking apply unchanged. A product that is a `Call` stays one, on the
rank's blocks, and sends its own messages. `intervals.py` has the arithmetic of indices.
"""
