"""What each kind of value does under indexing, attributes and arithmetic."""
