"""One rank: its slab of each array, its messages and its executable."""
