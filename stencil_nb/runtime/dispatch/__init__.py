"""For each place in the user's code: capture it, build it, and remember both under their guards."""
