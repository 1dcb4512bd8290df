"""Start compiled code, advance it in batches, and bind what it leaves."""
