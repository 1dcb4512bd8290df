"""Evaluates a region of the user's code symbolically, and changes nothing."""
