"""What a module runs on: a GPU through CuPy, or an emulator on the CPU."""
