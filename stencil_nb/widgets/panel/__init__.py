"""The panel: its controls, its live view and its code view."""
