"""The MPI back end."""
