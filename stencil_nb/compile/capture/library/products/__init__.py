"""Matrix products and `einsum`, as labelled sums."""
