"""Rewrites and analyses that fit a program to JAX, where arrays are values and nothing jumps."""
