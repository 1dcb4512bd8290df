"""Compile and run the printed function. These files import JAX.

`executable.py` launches a program for the runtime, and `traced_call.py` calls one for `to_jax`. Both rest on
`compiling.py`, with its `disk_cache.py`, and on `devices.py`, which moves arrays.
"""
