"""Launch a module's kernels, and replay them as graphs."""
