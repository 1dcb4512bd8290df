"""Domain decomposition over several JAX devices, under `jax.shard_map`.

`plan.py` splits each large array into slabs. `stores.py` prints one device's part of each statement, and
`reads.py` prints the lines that bring the operands to the device. Those lines call `support/slabs.py`,
which works out the halo messages while JAX traces.

`compile/distribute/` does the same job for MPI ranks, and the two share no analysis. The reason is that
`shard_map` runs one program, with one set of shapes, on all devices, while each rank has its own program:

- Slabs. All devices have slabs of one height, padded at the end, and mask the rows that are not theirs.
  Ranks have slabs and loop bounds of different sizes, which takes interval sets.
- Halos. A device fetches the planes for each load as a temporary, and XLA merges equal fetches. That takes
  only the load's own slice. A rank keeps ghost planes in memory for several iterations and computes some
  planes redundantly, which takes a backward analysis of the whole loop.
- The split axis. On devices it depends only on an array's shape, because an array stays there between
  programs and is uploaded before its uses are known. Ranks choose it for each program, from the uses.
- Irregular reads. Devices can always gather a whole array, and so refuse nothing. Ranks refuse the program.
"""
