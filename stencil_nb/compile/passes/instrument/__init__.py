"""Passes that let the host see what compiled code does: its failed checks, its errors and its traffic."""
