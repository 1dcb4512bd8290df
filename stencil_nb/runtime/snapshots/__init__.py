"""Running a cell more than once, or on the side: what it can reach, snapshots of that, and private copies."""
