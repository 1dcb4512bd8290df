"""Runs the user's code in CPython, and hands what it can to the compiler."""
