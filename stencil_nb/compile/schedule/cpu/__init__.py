"""Fusion, storage folding and temporal blocking for CPU threads."""
