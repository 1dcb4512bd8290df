"""Load the compiled functions, and run them on a pool of threads."""
