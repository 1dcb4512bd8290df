"""Temporal blocking of sources and receivers: statements that touch only a few of the grid's points.

prologue.py     a pass: work out a loop's index arrays once, and sort its points by plane
placement.py    the maps of a statement whose places variables or index arrays decide
"""
