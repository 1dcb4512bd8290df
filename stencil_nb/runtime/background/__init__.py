"""Run a cell on a thread of its own, for the panel to play, pause, step and adjust between two steps."""
