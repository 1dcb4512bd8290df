"""Functions from nodes to nodes. Each checks its arguments, and finds its result's shape and dtype."""
