"""Random time loops of the kinds that are blocked over time, and random schedules for them."""

import random

SHAPINGS = ["spare=off", "spare=on", "pair=on", "pair=on"]
"""The settings that change the machine code."""


def draw_schedule(rng):
    settings = {
        "depth": rng.choice([1, 2, 2, 3, 4, 7, "auto"]),
        "tile": rng.choice(["off", "auto", 1, 2, 3, 5, 9]),
        "chunk": rng.choice(["off", "auto", 1, 2, 3, 8]),
        "split": rng.choice(["1x1", "2x1", "1x2", "3x1", "2x2", "3x2", "4x4", "16x1", "auto"]),
    }
    return ",".join(f"{name}={value}" for name, value in settings.items())


def draw_gpu_schedule(rng):
    settings = {
        "depth": rng.choice([1, 2, 2, 3, 3, 4, 7]),
        "cells": rng.choice([1, 1, 2, 4, "2x1", "2x2", "4x1"]),
        "warps": rng.choice([1, 2, 4, 8, "auto"]),
        "chunk": rng.choice(["off", "auto", 1, 5, 23]),
        "prefetch": rng.choice([1, 2, 3]),
        "staging": rng.choice(["on", "off"]),
        "loaders": rng.choice(["auto", "off", 1, 2]),
    }
    return ",".join(f"{name}={value}" for name, value in settings.items())


class Sweeps:
    """Values are unsigned integers that wrap round, so that one stale element spoils the answer for good."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.rank = rng.choice([1, 2, 2, 2, 3, 3])
        self.is_periodic = [rng.random() < 0.4 for _ in range(self.rank)]
        self.lead = "..., " if rng.random() < 0.2 else ""
        self.order = rng.choice("CCCF") if not self.lead else "C"
        lines = [line for _ in range(rng.choice([1, 1, 2, 3])) for line in self._part(nested=False)]
        if rng.random() < 0.2:
            lines = [
                f"for sweep in range({rng.randint(2, 6)}):",
                *self._indented(lines),
                *self._part(nested=True),
            ]
        self.cell = "\n".join(["for n in range(steps):", *self._indented(lines)])

    def setup(self, rng, is_wide=False):
        """A wide grid has some of a GPU's tiles that touch no side."""
        shape = [rng.randint(9, 150 if self.rank < 3 else 60), rng.randint(9, 70), rng.randint(9, 12)][
            : self.rank
        ]
        if is_wide:
            shape = [*[rng.randint(30, 45)] * (self.rank - 1), rng.randint(70, 150 if self.rank < 3 else 90)]
        shape = tuple([3] * bool(self.lead) + (shape if self.order == "C" else shape[::-1]))
        return (
            f"weight, steps, rng = 1, {rng.randint(1, 17)}, np.random.default_rng(0)\n"
            f"a, b, c = (rng.integers(0, 2**32, {shape}, np.uint32).copy('{self.order}') for _ in range(3))\n"
            f"line = np.zeros((steps, {shape[-1]}), np.uint32)\n"
            "near, far = np.array([0, 8, 3, 3]), np.array([-1, -9, 5, 5])\n"
            "heard = np.zeros((steps, 4), np.uint32)\n"
            "pulse, trace = np.arange(steps, dtype=np.uint32), np.zeros(steps, np.uint32)"
        )

    @staticmethod
    def _indented(lines):
        return ["    " + line for line in lines]

    def _at(self, name, indices):
        return f"{name}[{self.lead}{', '.join(indices)}]"

    def _box(self, name, margins, shifts=None):
        pairs = zip(margins, shifts or [0] * self.rank, strict=True)
        return self._at(name, [f"{low + s}:{s - high or ''}" for (low, high), s in pairs])

    def _shifted(self, name, margins):
        shifts = [self.rng.randint(-low, high) for low, high in margins]
        return self._box(name, margins, shifts)

    def _rolled(self, name):
        axis = self.rng.randrange(self.rank)
        return (
            f"np.roll({name}, {self.rng.choice([-2, -1, 1, 1])}, {axis - self.rank})"
            if self.is_periodic[axis]
            else name
        )

    def _face(self, name, axis, index):
        return self._at(name, [str(index) if k == axis else ":" for k in range(self.rank)])

    def _point(self, name):
        indices = [self.rng.choice([0, 2, 5, -1, -4]) for _ in range(self.rank)]
        return f"{name}{[1] * bool(self.lead) + indices}"

    def _listed(self, name):
        indices = [self.rng.choice(["near", "far", "far", "4"]) for _ in range(self.rank - 1)]
        return f"{name}[{', '.join(['1'] * bool(self.lead) + [*indices, self.rng.choice(['near', 'far'])])}]"

    def _part(self, nested):
        rng = self.rng
        x, y, z = rng.sample("abc", 3)
        source = rng.choice([x, y])
        margins = [(rng.randint(0, 2), rng.randint(0, 2)) for _ in range(self.rank)]
        axis, temporary = rng.randrange(self.rank), rng.choice(["flux", "rate", "held"])
        dear = f"({source} // 3 + {z} // 5)"

        def stencil(*names):
            return " + ".join(f"{k} * {self._shifted(rng.choice(names), margins)}" for k in (3, 5, 7))

        update = f"{self._box(x, margins)} {rng.choice(['=', '+='])} {stencil(source, source, z)}"
        odd = self._at(x, [f"{rng.choice([1, 2])}:-2:2" for _ in range(self.rank)])
        choices = [
            [update],
            [update],
            [
                f"{self._box(y, margins)} = {stencil(x)}",
                rng.choice([f"{x}, {y} = {y}, {x}", f"{x}, {y}, {z} = {y}, {z}, {x}"]),
            ],
            [f"{temporary} = {dear}", f"{self._box(x, margins)} += {stencil(temporary)}"],
            [
                f"{temporary} = {dear}",
                f"{self._box(x, margins)} += {stencil(temporary)}",
                f"{y} += {temporary}",
            ],
            [
                f"{temporary} = {dear}",
                f"{self._face(temporary, axis, 0)} = {self._face(temporary, axis, 1)}",
                f"{self._box(temporary, margins)} += {stencil(x)}",
                f"{self._box(x, margins)} += {stencil(temporary)}",
            ],
            [f"{x} += 3 * {self._rolled(source)} + 5 * {self._rolled(x)}"],
            [
                f"{temporary} = {dear}",
                f"{x} += 3 * {self._rolled(temporary)} + 5 * {self._rolled(temporary)}",
            ],
            [f"{x} = 3 * {self._rolled(x)} + {self._rolled(y)}"],
            [f"old = {x}.copy()", f"{self._box(x, margins)} = {stencil('old')}"],
            [
                update,
                f"{self._face(x, axis, 0)} = {self._face(x, axis, 1)}",
                f"{self._face(x, axis, -1)} = 7",
            ],
            [
                update,
                f"{self._face(x, axis, 0)} = {self._face(x, axis, -2)}",
                f"{self._face(x, axis, -1)} = {self._face(x, axis, 1)}",
            ],
            [f"{odd} += 3 * {odd.replace('1:-2', '0:-3').replace('2:-2', '3:-1')}", update],
            [update, f"{self._point(x)} += pulse[n]", f"trace[n] = {self._point(y)}"],
            [
                update,
                f"line[n] = {x}[{', '.join(['0'] * bool(self.lead) + ['4'] * (self.rank - 1) + [':'])}]",
            ],
            ["weight = weight * 5 % 7 + n", f"{self._box(x, margins)} = np.uint32(weight) * ({stencil(x)})"],
            [update, f"{self._listed(x)} += pulse[n]", f"heard[n] = {self._listed(y)} + {self._listed(x)}"],
            [f"change = {y} - {x}", f"{self._box(y, margins)} = {stencil(x)}", f"{x}, {y} = {y}, {x}"],
            [update, f"seen = {self._point(x)}"],
        ]
        part = rng.choice(choices)
        if not nested and rng.random() < 0.25:
            extra = rng.choice([[f"total = {x}.sum()"], [f"{self._point(x)} += 1"], self._part(nested=True)])
            return [*part, f"if n {rng.choice(['% 5 == 3', '< 4', '% 2'])}:", *self._indented(extra)]
        return part
