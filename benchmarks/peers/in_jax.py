"""The steps of `plain_jax.py` on the CPU, compiled ahead, with donated buffers and no transfer timed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import plain_jax
from harness import Contender


def looping(step, changing, fixed, start):
    @functools.partial(jax.jit, donate_argnums=1)
    def steps(others, state):
        return jax.lax.fori_loop(0, start["nt"], lambda t, state: step(others, t, *state), state)

    def on_device(v):
        with jax.default_device(jax.devices("cpu")[0]):
            arrays = (
                {name: jnp.array(v[name]) for name in fixed},
                tuple(jnp.array(v[name]) for name in changing),
            )
        return jax.block_until_ready(arrays)

    with jax.enable_x64(True):
        compiled = steps.lower(*on_device(start)).compile()

    def run(v, stopwatch):
        with jax.enable_x64(True):
            arguments = on_device(v)
            with stopwatch:
                results = jax.block_until_ready(compiled(*arguments))
        v.update(zip(changing, map(np.asarray, results), strict=True))

    # It takes several times as long as the other peers.
    return Contender(run, warm_ups=0, most_rounds=2)


def jacobi2d(start):
    return looping(plain_jax.jacobi2d, ["u"], [], start)


def heat3d(start):
    return looping(plain_jax.heat3d, ["T", "T2"], ["Ci", "c"], start)
