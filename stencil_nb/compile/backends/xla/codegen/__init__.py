"""Print a program as a pure JAX function."""
