"""Fusion, temporal blocking and storage folding for CPU threads.

A stencil that passes over memory once for each statement is limited by memory's bandwidth. This package
arranges for one pass, a *sweep*, to run all the statements of several iterations while the data is in cache.

The first half decides what the generated code looks like:

    pipeline.py             passes that prepare the IR: double buffering and unrolling by two
    stages.py               a *stage* is an array statement, with affine maps onto two schedule dimensions
    points/                 the maps of sources and receivers, which index arrays or variables place
    skewing.py              how far each stage has to trail the others
    fusion.py               stages -> kernels
    temporal_blocking.py    a loop's kernels -> a *fusion group*, whose iterations can share a sweep
    row_fusion.py           neighbouring stages that go in step -> one *row loop*
    interior.py             on a rank: the planes of a group that need no halo

The second half makes tables that the code follows, so another tiling needs no compiling:

    cost_features.py        a group -> its arithmetic and memory traffic
    cost_model.py           those -> the best few tilings: a depth, a tile, a chunk and a split
    split_tiling.py         a tiling -> each thread's *split tiles*, in phases
    storage_folding.py      a few planes of memory for each temporary, in each split tile
    jobs.py                 all of that as one `Plan`
    explain.py              a tiling in words, for the report

`backends/numba/run/tables.py` encodes a plan, and `backends/numba/support/sweeping.py` runs it.
"""
