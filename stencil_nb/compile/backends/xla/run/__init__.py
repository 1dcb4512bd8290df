"""Compile the printed function with XLA, and call it."""
