"""`stencil_nb.compare` and `--compare`: time one cell on several targets, and tabulate the runs."""
