"""The one intermediate form that every front end produces and every back end consumes."""
