"""The machine and the process: caches, cores and locks. Nothing here knows the IR."""
