"""What a run shows: progress, highlighted code, and the live panel.

`progress` and `listing` need only IPython. The folders make up the panel, which needs the `notebook` extra.
"""
