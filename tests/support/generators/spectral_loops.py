"""Random time loops with transforms and solves between their stencils, swaps and branches."""

import random

SHAPES = [(12,), (64,), (7, 10), (128, 32), (3, 16, 12), (4, 6, 5)]


class SpectralLoop:
    """All values stay finite, and on the CPU every operation is rounded as NumPy's is."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.shape = shape = rng.choice(SHAPES)
        layouts = [".copy()"] * 4 + [".copy('F')", "[::-1]", ".repeat(2, -1)[..., ::2]"]
        arrays = [f"{name} = rng.random({shape}){rng.choice(layouts)}" for name in "abc"]
        side = shape[0]
        matrix = f"M = rng.random(({side}, {side})) + {side} * np.eye({side})"
        self.setup = "\n".join(["rng = np.random.default_rng(0)", *arrays, matrix, "total, log = 0.0, []"])
        self.cell = "\n".join([f"for n in range({rng.randint(2, 9)}):", *self._block(1)])

    def _call(self, x):
        rng, shape = self.rng, self.shape
        axis, axes = rng.randrange(len(shape)), tuple(rng.sample(range(len(shape)), len(shape)))
        columns = f"({x}).reshape({shape[0]}, -1)"
        return rng.choice(
            [
                f"np.fft.ifftn(np.fft.fftn({x}) - 1).real",
                f"np.fft.fftn({x}, axes={axes}, norm='forward').imag",
                f"np.fft.irfft(np.fft.rfft({x}, axis={axis}).conj(), {shape[axis]}, {axis})",
                f"np.fft.irfftn(np.fft.rfftn({x}, axes={axes}), {[shape[k] for k in axes]}, {axes})",
                f"np.fft.hfft({x}, {shape[axis]}, {axis}, 'forward')",
                f"np.fft.ifftshift({x})",
                f"np.linalg.solve(M, {columns}).reshape({shape})",
                f"np.linalg.solve(M * (n - {rng.randint(3, 30)}), {columns}).reshape({shape})",
            ]
        )

    def _statement(self):
        rng = self.rng
        x, y, z = rng.sample("abc", 3)
        call = self._call(rng.choice([x, y, f"{x} - {y}", f"{y}[::-1]", self._call(y)]))
        return rng.choice(
            [
                *[f"{x} = {call}", f"{x}[...] = {call}", f"{x} = {x} / 2 + {call}", f"{x} -= {call}"] * 2,
                f"kept = {call}",
                f"{x} = {call}; {x}[0] = n",
                f"{x}[1:-1] = ({x}[2:] + {x}[:-2]) / 2",
                f"{x}[0] = {x}[1]",
                f"{x}[0] = {y}[0] + {y}[1] + {y}[2]",
                f"{x}, {y} = {y}, {x}",
                f"{x} = {y} - {z}",
                f"total += ({call})[{(1,) * len(self.shape)}]",
                f"log.append(({call}).max())",
            ]
        )

    def _block(self, depth):
        rng = self.rng
        for _ in range(rng.randint(1, 3) + (depth == 1)):
            if depth < 3 and rng.random() < 0.25:
                yield "    " * depth + rng.choice(
                    ["if n % 2:", "if a.max() > b.max():", "for _ in range(n % 3):", "for _ in range(2):"]
                )
                yield from self._block(depth + 1)
            else:
                yield "    " * depth + self._statement()
        if depth == 1 and rng.random() < 0.2:
            yield "    if c.max() > 2: break"
