"""`stencil_nb.compare` and `--compare`."""
