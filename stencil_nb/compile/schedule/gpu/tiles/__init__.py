"""Temporal blocking on a GPU, by overlapped tiles: one *pass* over memory takes several steps of a loop.

A GPU's blocks cannot wait for each other, so each computes again the cells of its neighbours that it needs.

    main_path    the statements that an iteration usually runs
    grid         the space in which they lie
    stages       where a statement lies in it, and what it reads
    step         one iteration as a chain of stages, each of which makes a new value of a field
    memories     what a pass has to store, and which arrays must not be the same
    wavefront    several steps in a row: how far each stage lags, and what stays in registers
    work, model  what a plan takes of a card, and how long a step then lasts
    solver       the tile, the depth and the loading that the model finds best
"""
