"""A `Report` in words. It opens with `time_spent` and `advice`, and the `details` stand behind a fold."""
