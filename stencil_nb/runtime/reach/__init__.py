"""Which objects some code can get at: `reachable` for a cell, and `sharing` for the user's other threads."""
