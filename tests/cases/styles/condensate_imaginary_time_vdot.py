"""A rotating Bose condensate relaxed in imaginary time, with nested operators, vdot and renormalisation."""

from numpy import conj, linspace, newaxis, pad, random, vdot, zeros
from numpy.linalg import norm

x = linspace(-5, 5, 26)[:, newaxis]
y = linspace(-4, 4, 21)[newaxis, :]
h = 0.4
gen = random.default_rng(306)
psi = (x + 1j * y + gen.normal(0, 0.3, (26, 21))) / (1 + x**2 + y**2) ** 2


def hamiltonian(trap, *, g=0.0, rotation=0.0):
    V = trap(x, y)
    calls = 0

    def apply(f):
        nonlocal calls
        calls += 1
        p = pad(f, 1)
        east, west, north, south = p[2:, 1:-1], p[:-2, 1:-1], p[1:-1, 2:], p[1:-1, :-2]
        Hf = -(east + west + north + south - 4 * f) / (2 * h**2)
        Hf += (V + g * (conj(f) * f).real) * f
        if rotation:
            Hf += 1j * rotation * (x * (north - south) - y * (east - west)) / (2 * h)
        return Hf

    def count():
        return calls

    return apply, count


# %% stencil strict rtol=1e-12
H, times_applied = hamiltonian(lambda x, y: (x**2 + 1.3 * y**2) / 2, g=20.0, rotation=0.4)
mu = zeros(30)
for k in range(mu.size):
    psi /= norm(psi) * h
    Hpsi = H(psi)
    mu[k] = vdot(psi, Hpsi).real * h**2
    residual = norm((Hpsi - mu[k] * psi).ravel())
    if residual < 1e-6:
        break
    psi -= 0.02 * Hpsi
else:
    print(f"not converged after {times_applied()} steps: mu = {mu[-1]:.4g}, residual {residual:.3g}")
column_density = (psi.real**2 + psi.imag**2).sum(axis=1) * h
