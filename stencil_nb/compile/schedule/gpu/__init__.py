"""Which statements share a GPU kernel."""
