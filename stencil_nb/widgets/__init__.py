"""What a run shows: progress, highlighted code, and the live panel.

`panel`, `board` and `plots` need the `lab` extra. The other modules need only IPython.
"""
