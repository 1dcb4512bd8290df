"""Fit a program to JAX, where arrays are immutable values and control cannot jump.

`pipeline.py` lists the rewrites, which are in `abort_flag.py` and `aliasing.py`. The other files are
analyses, which the printer consults:

- `liveness.py`: which symbols a loop or a branch has to pass on.
- `unrolling.py`: how far to unroll a loop so that XLA copies no array.
- `copies.py`: which writes must not get an optimisation barrier.
- `rounding.py`: which values to hide from XLA, so that it rounds as NumPy does.
- `static_trip_counts.py` and `safe_select.py`: what `jax.grad` needs, for `to_jax` only.
"""
