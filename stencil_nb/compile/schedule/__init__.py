"""In which order, and on which thread, the elements of a program are computed. It never changes a result."""
