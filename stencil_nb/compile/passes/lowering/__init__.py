"""Passes that only some targets run."""
