"""From a graph to its values: find what repeats, roll that into loops, print NumPy source, and run it."""
