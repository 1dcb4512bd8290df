"""Two-group reactor criticality by power iteration, with Gauss-Seidel on flat arrays as ported from C."""

import numpy as N

NX, NY, H = 13, 9, 12.0
# rows: reflector, fresh fuel, burnt fuel; columns: fast and thermal group
DIFF = N.array([[1.3, 0.5], [1.5, 0.4], [1.5, 0.4]])
REMOVE = N.array([[0.04, 0.01], [0.03, 0.08], [0.03, 0.085]])
FISSION = N.array([[0.0, 0.0], [0.004, 0.135], [0.003, 0.12]])
SCATTER = N.array([0.04, 0.02, 0.02])
core = N.zeros((NY, NX), dtype=N.int8)
core[2:-2, 2:-2] = N.random.RandomState(313).randint(1, 3, (NY - 4, NX - 4))
flux2d = [N.pad(N.ones((NY - 2, NX - 2)), 1) for group in range(2)]
total_sweeps = 0


def idx(i, j):
    return j * NX + i


def gauss_seidel(phi, src, mat, g, nsweep=3):
    global total_sweeps
    for s in range(nsweep):
        for j in range(1, NY - 1):
            for i in range(1, NX - 1):
                p = idx(i, j)
                top = src[p]
                bottom = REMOVE[mat[p], g]
                for q in (p - 1, p + 1, p - NX, p + NX):
                    d1, d2 = DIFF[mat[p], g], DIFF[mat[q], g]
                    link = 2.0 * d1 * d2 / (d1 + d2) / (H * H)
                    top += link * phi[q]
                    bottom += link
                phi[p] = top / bottom
        total_sweeps += 1


# %% stencil strict rtol=1e-12
mat = core.flatten()
fast, thermal = flux2d[0].ravel(), flux2d[1].reshape(NX * NY)  # views of the maps
keff = 1.0
born = FISSION[mat, 0] * fast + FISSION[mat, 1] * thermal
for outer in range(8):
    gauss_seidel(fast, born / keff, mat, 0)
    gauss_seidel(thermal, SCATTER[mat] * fast, mat, g=1, nsweep=2)
    last, born = born, FISSION[mat, 0] * fast + FISSION[mat, 1] * thermal
    keff *= N.dot(born, born) / (born @ last)
    print("outer %2d  k = %.4f  change %.2e" % (outer, keff, N.linalg.norm(born - last, N.inf)))
power = born.reshape((NY, NX)) / N.mean(born[mat != 0])
