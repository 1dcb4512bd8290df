"""A hanging cable net on an edge list, with np.add.at, bincount, einsum and a generator of time steps."""

from types import SimpleNamespace

import numpy as np

rows, cols = 6, 9
node = np.arange(rows * cols).reshape(rows, cols)
a = np.concatenate([node[:, :-1].ravel(), node[:-1].ravel()])
b = np.concatenate([node[:, 1:].ravel(), node[1:].ravel()])
pos = np.column_stack([node.ravel() % cols, node.ravel() // cols, np.zeros(node.size)])
pos += np.random.default_rng(315).normal(scale=0.02, size=pos.shape)
net = SimpleNamespace(pos=pos, vel=np.zeros_like(pos), rest=0.85, k=40.0, drag=1.5)
anchors = [0, cols - 1, -cols, -1]


def forces(net, gravity=(0.0, 0.0, -1.0)):
    span = net.pos[b] - net.pos[a]
    length = np.sqrt(np.einsum("ij,ij->i", span, span))
    tension = net.k * (length - net.rest)
    tension[tension < 0] = 0  # cables cannot push
    pull = (tension / length)[:, None] * span
    total = np.asarray(gravity) - net.drag * net.vel
    np.add.at(total, a, pull)
    for axis in range(3):
        total[:, axis] -= np.bincount(b, weights=pull[:, axis], minlength=len(total))
    return total, tension


def simulate(net, dt, steps):
    for n in range(1, steps + 1):
        f, tension = forces(net)
        net.vel += dt * f
        net.vel[anchors] = 0.0
        net.pos += dt * net.vel
        yield n * dt, tension


# %% stencil rtol=1e-12
sag = np.array([])
for t, tension in simulate(net, dt=0.02, steps=30):
    sag = np.append(sag, -net.pos[:, 2].min())
worst = np.argmax(tension)
print(f"t = {t:.2f}: sag {sag[-1]:.3f}, cable {a[worst]}-{b[worst]} carries {tension[worst]:.3f}")
