"""Print a program as one CUDA C module: its kernels, and the control kernel that orders them."""
