"""Each workload transcribed to JAX statement by statement: `.at[].set` in a `fori_loop`, under `jax.jit`.

A step takes the variables that stay fixed, its number, and then the arrays that it changes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

IN2, IN3 = np.s_[1:-1, 1:-1], np.s_[1:-1, 1:-1, 1:-1]


def around(A):
    return A[2:, 1:-1] + A[:-2, 1:-1] + A[1:-1, 2:] + A[1:-1, :-2]


def acoustic3d(v, t, P, Vx, Vy, Vz):
    Vx = Vx.at[1:-1].add(-v["a"] * (P[1:] - P[:-1]))
    Vy = Vy.at[:, 1:-1].add(-v["a"] * (P[:, 1:] - P[:, :-1]))
    Vz = Vz.at[:, :, 1:-1].add(-v["a"] * (P[:, :, 1:] - P[:, :, :-1]))
    P -= v["b"] * ((Vx[1:] - Vx[:-1]) + (Vy[:, 1:] - Vy[:, :-1]) + (Vz[:, :, 1:] - Vz[:, :, :-1]))
    return P, Vx, Vy, Vz


def cavity_small(v, t, psi, w):
    h = v["h"]
    psi = lax.fori_loop(0, v["sweeps"], lambda _, p: p.at[IN2].set(0.25 * (around(p) + h * h * w[IN2])), psi)
    w = w.at[0, :].set(-2 * psi[1, :] / (h * h))
    w = w.at[-1, :].set(-2 * psi[-2, :] / (h * h))
    w = w.at[:, 0].set(-2 * psi[:, 1] / (h * h))
    w = w.at[:, -1].set(-2 * psi[:, -2] / (h * h) - 2 / h)
    ux = (psi[1:-1, 2:] - psi[1:-1, :-2]) / (2 * h)
    uy = (psi[:-2, 1:-1] - psi[2:, 1:-1]) / (2 * h)
    carried = (ux * (w[2:, 1:-1] - w[:-2, 1:-1]) + uy * (w[1:-1, 2:] - w[1:-1, :-2])) / (2 * h)
    return psi, w.at[IN2].add(v["dt"] * (v["nu"] * (around(w) - 4 * w[IN2]) / (h * h) - carried))


def flame(v, t, T, fuel):
    mid = T[IN2]
    burnt = 0.02 * fuel * jnp.exp(-2 / mid)
    return T.at[IN2].add(0.2 * (around(T) - 4 * mid) + burnt - 0.01 * jnp.tanh(mid - 0.5)), fuel - burnt


def gray_scott(v, t, U, V):
    def laplacian(A):
        return jnp.roll(A, 1, 0) + jnp.roll(A, -1, 0) + jnp.roll(A, 1, 1) + jnp.roll(A, -1, 1) - 4 * A

    reaction = U * V * V
    U += v["du"] * laplacian(U) - reaction + v["feed"] * (1 - U)
    V += v["dv"] * laplacian(V) + reaction - (v["feed"] + v["kill"]) * V
    return U, V


def heat3d(v, t, T, T2):
    curvature = (
        (T[2:, 1:-1, 1:-1] - 2 * T[IN3] + T[:-2, 1:-1, 1:-1])
        + (T[1:-1, 2:, 1:-1] - 2 * T[IN3] + T[1:-1, :-2, 1:-1])
        + (T[1:-1, 1:-1, 2:] - 2 * T[IN3] + T[1:-1, 1:-1, :-2])
    )
    return T2.at[IN3].set(T[IN3] + v["c"] * v["Ci"][IN3] * curvature), T


def heat3d_fluxes(v, t, T):
    qx = T[1:, 1:-1, 1:-1] - T[:-1, 1:-1, 1:-1]
    qy = T[1:-1, 1:, 1:-1] - T[1:-1, :-1, 1:-1]
    qz = T[1:-1, 1:-1, 1:] - T[1:-1, 1:-1, :-1]
    div = (qx[1:] - qx[:-1]) + (qy[:, 1:] - qy[:, :-1]) + (qz[:, :, 1:] - qz[:, :, :-1])
    return (T.at[IN3].add(v["c"] * v["Ci"][IN3] * div),)


def jacobi2d(v, t, u):
    u = u.at[IN2].set(0.25 * around(u))
    return (u.at[1:-1, 0].set(u[1:-1, 1]),)


def navier_stokes3d(v, t, U, V, W, P, rate):
    def laplacian(A):
        return (
            (A[2:, 1:-1, 1:-1] + A[:-2, 1:-1, 1:-1])
            + (A[1:-1, 2:, 1:-1] + A[1:-1, :-2, 1:-1])
            + (A[1:-1, 1:-1, 2:] + A[1:-1, 1:-1, :-2])
            - 6 * A[IN3]
        )

    def reflected(A, axis, sign, lid=0):
        at = (slice(None),) * axis
        return A.at[(*at, 0)].set(sign * A[(*at, 1)]).at[(*at, -1)].set(2 * lid + sign * A[(*at, -2)])

    U = reflected(reflected(U, 1, -1), 2, -1, v["lid"])
    V = reflected(reflected(V, 0, -1), 2, -1)
    W = reflected(reflected(W, 0, -1), 1, -1)
    uu = (0.5 * (U[1:, 1:-1, 1:-1] + U[:-1, 1:-1, 1:-1])) ** 2
    vv = (0.5 * (V[1:-1, 1:, 1:-1] + V[1:-1, :-1, 1:-1])) ** 2
    ww = (0.5 * (W[1:-1, 1:-1, 1:] + W[1:-1, 1:-1, :-1])) ** 2
    uv = 0.25 * (U[:, 1:, 1:-1] + U[:, :-1, 1:-1]) * (V[1:, :, 1:-1] + V[:-1, :, 1:-1])
    uw = 0.25 * (U[:, 1:-1, 1:] + U[:, 1:-1, :-1]) * (W[1:, 1:-1, :] + W[:-1, 1:-1, :])
    vw = 0.25 * (V[1:-1, :, 1:] + V[1:-1, :, :-1]) * (W[1:-1, 1:, :] + W[1:-1, :-1, :])
    du = jnp.diff(uu, axis=0) + jnp.diff(uv[1:-1], axis=1) + jnp.diff(uw[1:-1], axis=2)
    dv = jnp.diff(uv[:, 1:-1], axis=0) + jnp.diff(vv, axis=1) + jnp.diff(vw[:, 1:-1], axis=2)
    dw = jnp.diff(uw[:, :, 1:-1], axis=0) + jnp.diff(vw[:, :, 1:-1], axis=1) + jnp.diff(ww, axis=2)
    U, V, W = (A.at[IN3].add(v["dt"] * (v["nu"] * laplacian(A) - d)) for A, d in ((U, du), (V, dv), (W, dw)))
    div = (
        jnp.diff(U[:, 1:-1, 1:-1], axis=0)
        + jnp.diff(V[1:-1, :, 1:-1], axis=1)
        + jnp.diff(W[1:-1, 1:-1, :], axis=2)
    )

    def sweep(_, state):
        P, rate = state
        rate = v["damping"] * rate + (laplacian(P) - div)
        P = P.at[IN3].add(v["dtau"] * rate)
        return reflected(reflected(reflected(P, 0, 1), 1, 1), 2, 1), rate

    P, rate = lax.fori_loop(0, v["sweeps"], sweep, (P, rate))
    U, V, W = (A.at[IN3].add(-jnp.diff(P[IN3], axis=axis)) for axis, A in enumerate((U, V, W)))
    return U, V, W, P, rate


def red_black(v, t, u):
    for i, j in ((1, 1), (2, 2), (1, 2), (2, 1)):
        rows = u[i - 1 : -2 : 2, j:-1:2] + u[i + 1 :: 2, j:-1:2]
        total = rows + u[i:-1:2, j - 1 : -2 : 2] + u[i:-1:2, j + 1 :: 2] + v["f"][i:-1:2, j:-1:2]
        u = u.at[i:-1:2, j:-1:2].set(0.25 * total)
    return (u,)


def wave_loops(v, t, old, now, new, trace):
    """With the index loops as slices: element by element, JAX would take hours."""
    n = len(now)
    new = new.at[IN2].set(2 * now[IN2] - old[IN2] + v["speed2"][IN2] * (around(now) - 4 * now[IN2]))
    new = new.at[n // 2, n // 2].add(v["source"][t])
    return now, new, old, trace.at[t].set(new[n // 3, n // 3])


def contender(name):
    """A function that runs the workload on its variables, NumPy arrays in and NumPy arrays out."""
    step = globals()[name]
    changing = step.__code__.co_varnames[2 : step.__code__.co_argcount]

    @jax.jit
    def steps(fixed, state):
        return lax.fori_loop(0, fixed["nt"], lambda t, state: step(fixed, t, *state), state)

    def run(variables):
        fixed = {
            key: value
            for key, value in variables.items()
            if isinstance(value, int | float | np.ndarray) and key not in changing
        }
        with jax.enable_x64(True):
            results = steps(fixed, tuple(variables[key] for key in changing))
            variables.update(zip(changing, map(np.asarray, results), strict=True))

    return run
