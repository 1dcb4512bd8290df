"""Recover a plate's conductivity from a few snapshots of its temperature, by gradients through the solver."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import stencil_nb

n, snapshots, steps_between, dt = 32, 5, 40, 0.05


def simulate(k, T):
    """Plain NumPy. The edges keep their temperature."""
    kx, ky = 0.5 * (k[1:, 1:-1] + k[:-1, 1:-1]), 0.5 * (k[1:-1, 1:] + k[1:-1, :-1])
    history = np.zeros((snapshots, n, n))
    for snapshot in range(snapshots):
        for _ in range(steps_between):
            qx = kx * (T[1:, 1:-1] - T[:-1, 1:-1])
            qy = ky * (T[1:-1, 1:] - T[1:-1, :-1])
            T[1:-1, 1:-1] += dt * (qx[1:] - qx[:-1] + qy[:, 1:] - qy[:, :-1])
        history[snapshot] = T
    return history


def recover():
    """The true conductivity, and the one that is found from a uniform guess."""
    x, y = np.meshgrid(np.linspace(0, 1, n), np.linspace(0, 1, n), indexing="ij")
    true_k = 1 + np.exp(-((x - 0.35) ** 2 + (y - 0.6) ** 2) / 0.02)
    true_k -= 0.5 * np.exp(-((x - 0.7) ** 2 + (y - 0.3) ** 2) / 0.02)
    starts = np.array([np.sin(4 * np.pi * x), np.sin(4 * np.pi * y), np.cos(3 * np.pi * (x + y))])
    noise = 1e-4 * np.random.default_rng(0).standard_normal((len(starts), snapshots, n, n))
    observed = np.array([simulate(true_k, start.copy()) for start in starts]) + noise

    experiments = jax.vmap(stencil_nb.to_jax(simulate), in_axes=(None, 0))

    @jax.jit
    @jax.value_and_grad
    def misfit(flat_k):
        k = flat_k.reshape(n, n)
        roughness = jnp.sum(jnp.diff(k, axis=0) ** 2) + jnp.sum(jnp.diff(k, axis=1) ** 2)
        return jnp.sum((experiments(k, starts) - observed) ** 2) + 1e-4 * roughness

    # The upper bound keeps the explicit scheme stable.
    fit = minimize(misfit, np.ones(n * n), jac=True, method="L-BFGS-B", bounds=[(0.1, 4)] * n * n)
    return true_k, fit.x.reshape(n, n)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    true_k, found_k = recover()
    print(f"largest error of the uniform guess: {np.abs(true_k - 1).max():.3f}")
    print(f"largest error after fitting:        {np.abs(true_k - found_k).max():.3f}")
