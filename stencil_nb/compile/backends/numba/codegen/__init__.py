"""Print a scheduled program as Numba source: a driver and its kernels."""
