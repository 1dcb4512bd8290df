"""The functions that generated JAX code calls."""
