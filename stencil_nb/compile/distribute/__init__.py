"""Cut a program into one for each rank, which holds a slab of every large array. Nothing here needs MPI."""
