"""Run a cell on a thread of its own, for the panel."""
