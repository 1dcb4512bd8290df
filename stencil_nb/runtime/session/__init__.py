"""One run's options, state and results."""
