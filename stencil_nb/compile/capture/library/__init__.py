"""A handler for each NumPy function, builtin and operator that compiles. A new function goes here."""
