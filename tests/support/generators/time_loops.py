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


class Surveys(Sweeps):
    """Loops with mirrored ghost layers, wide stencils, and sources and receivers of every kind."""

    def setup(self, rng, is_wide=False):
        least = 20 if self.rank < 3 else 12
        shape = [rng.randint(20, 170 if self.rank < 3 else 70), rng.randint(least, 70), rng.randint(12, 14)]
        shape = shape[: self.rank] if self.order == "C" else shape[: self.rank][::-1]
        shape = [min(shape)] * self.rank if rng.random() < 0.25 else shape
        count, low = rng.choice([1, 5, 20, 70, 600]), rng.choice([0, 0, -9])
        whole = tuple([3] * bool(self.lead) + shape)
        return (
            f"weight, steps, rng, count = 1, {rng.randint(1, 17)}, np.random.default_rng(0), {count}\n"
            f"a, b, c = (rng.integers(0, 2**32, {whole}, np.uint32).copy('{self.order}') for _ in range(3))\n"
            f"p0, p1, p2 = (rng.integers({low}, n - 3, count) for n in {(shape * 3)[:3]})\n"
            f"m0, m1, m2 = (rng.integers({low}, n - 3, steps) for n in {(shape * 3)[:3]})\n"
            "q0, q1, q2 = (p[:, None] + rng.integers(0, 3, 4) for p in (p0, p1, p2))\n"
            f"diagonal, bins = (rng.integers(0, n, count) for n in ({min(shape) - 3}, count))\n"
            "w, corners = rng.integers(0, 99, count, np.uint32), rng.integers(0, 99, (count, 4), np.uint32)\n"
            "pulse, trace = np.arange(steps, dtype=np.uint32), np.zeros(steps, np.uint32)\n"
            "heard, log = np.zeros((steps, count), np.uint32), []\n"
            "film = np.zeros((steps, *a[..., ::3].shape), np.uint32)"
        )

    def _cell(self, name, indices):
        return f"{name}[{', '.join(['1'] * bool(self.lead) + list(indices))}]"

    def _mirror(self, name, axis, depth):
        rng, skip = self.rng, self.rng.randint(0, 1)
        sides = [
            (
                f":{depth}",
                rng.choice([f"{2 * depth - 1 + skip}:{depth - 1 + skip}:-1", f"{depth}:{depth + 1}"]),
            ),
            (f"-{depth}:", f"{-depth - 1 - skip}:{-2 * depth - 1 - skip}:-1"),
        ]
        return [f"{self._face(name, axis, to)} = ~{self._face(name, axis, source)}" for to, source in sides]

    def _part(self, nested):
        rng, axes = self.rng, range(self.rank)
        x, y = rng.sample("abc", 2)
        depth, axis = rng.randint(2, 4), rng.choice(axes)
        radius = rng.choice([1, 1, 2, depth, 8 if self.rank < 3 else 5])
        margins, around = [(radius, radius)] * self.rank, [(depth, depth)] * self.rank

        def stencil(name, margins):
            return " + ".join(f"{k} * {self._shifted(name, margins)}" for k in (3, 5, 7))

        def each(name, form, shift=0):
            return self._cell(
                name, (form.format(k) + f" + {rng.randint(0, shift)}" * bool(shift) for k in axes)
            )

        update = rng.choice(
            [
                [f"{self._box(x, margins)} += {stencil(x, margins)}"],
                [f"{self._box(y, margins)} += {stencil(x, margins)}", f"{x}, {y} = {y}, {x}"],
                [f"{x} += 3 * {self._rolled(x)} + 5 * {self._rolled(y)}"],
            ]
        )
        ghosts = [
            line for k in rng.sample(axes, rng.randint(1, self.rank)) for line in self._mirror(x, k, depth)
        ]
        widths, mode = (
            [(0, 0)] * bool(self.lead) + around,
            rng.choice(["reflect", "symmetric", "edge", "wrap"]),
        )
        patch = self._cell(x, (f"abs(m{k}[n]) % 9:abs(m{k}[n]) % 9 + 3" for k in axes))
        points, moving = each(x, "p{}"), each(x, "m{}[n]")
        key = ", ".join(["1"] * bool(self.lead) + [f"{{0}}{k}" for k in axes])
        far_apart = f"{each(x, 'p{}[r]')} ^ {each(x, 'diagonal[r]')}"
        layer, row = self._face(x, axis, ":2"), self._face("{}", axis, "2:3")
        repeated = f"{layer} = ~{row.format(x)}", f"{layer} += {row.format('held')}"
        choices = [
            ghosts,
            ghosts,
            [
                f"padded = np.pad({x}, {widths}, '{mode}')",
                f"{rng.choice([x, y])} += {stencil('padded', around)}",
            ],
            [f"held = {x} // 3 + {y} // 5", *self._mirror("held", axis, depth), f"{y} += held"],
            [f"for k in range({depth}):", f"    {self._face(x, axis, 'k')} = {self._face(x, axis, '7 - k')}"],
            [f"{moving} ^= pulse[n]"],
            [f"{moving} = ~{moving} ^ {each(x, 'm{}[n]', 1)}"],
            [f"{self._cell(x, ['2 + n // 2' if k == axis else '5' for k in axes])} = weight"],
            [f"{self._face(x, axis, f'm{axis}[n]')} += pulse[n]"],
            [f"{patch} += pulse[n]"],
            [f"trace[n] = {moving} ^ ~{each(x, 'm{}[n]', 2)}"],
            [f"log.append({moving})"],
            [f"film[n] = {x}[..., ::3]"],
            [f"log.append({self._cell(x, (rng.choice(['::4', '1::2', '3']) for _ in axes))}.copy())"],
            [f"heard[n] = {points}"],
            [f"heard[n] = w * {points} + 3 * {each(x, 'p{}', 2)} + {each(y, 'p{}', 1)}"],
            [f"heard[n] = {points} + {each(x, 'p{}[::-1]')}"],
            [f"heard[n] = (corners * {each(x, 'q{}')}).sum(axis=1)"],
            ["for r in range(count):", f"    heard[n, r] = {each(x, 'p{}[r]')} ^ ~{each(x, 'p{}[r]', 1)}"],
            [f"{each(x, 'p{}', 1)} += w * pulse[n]"],
            [f"{each(x, 'q{}')} = corners + pulse[n]"],
            [f"{self._face(x, axis, f'p{axis}[:3]')} += pulse[n]"],
            [f"np.add.at({x}, ({key.format('p')},), w * pulse[n])"],
            [f"np.add.at({x}, ({key.format('q')},), corners * pulse[n])"],
            [
                "for r in range(count):",
                f"    {each(x, 'p{}[r]')} {rng.choice('^|')}= w[r] ^ {each(y, 'p{}[r]')}",
            ],
            [
                "for r in range(count):",
                *(f"    {each(x, 'p{}[r]', 1)} {op}= w[r] ^ pulse[n]" for op in "^|^"),
            ],
            [f"low, high = {points}, {each(x, 'p{}', 1)}", "heard[n] = w * low + high"],
            [f"{self._face(x, axis, [0, 1, -1])} = {self._face(x, axis, [3, 2, -2])}"],
            [f"{self._face(x, axis, [0, -1])} = {self._face(x, axis, [1, -2])}"],
            [f"held = {x} // 3 + {y} // 5", f"heard[n] = {each('held', 'p{}', 1)}", f"{y} += held"],
            [f"heard[n] += {each(x, 'diagonal')} + {each(x, 'diagonal + 1')}"],
            ["sent = w * pulse[n]", f"{self._cell(x, ['p0', 'm1[n]', '5'][: self.rank])} += sent"],
            ["w *= 3", "for r in range(count):", f"    w[bins[r]] ^= {far_apart}"],
            [f"held = {x} // 3 + {y} // 5", f"{x} += {self._rolled('held')}", *repeated],
        ]
        part = rng.choice(choices)
        if rng.random() < 0.1:
            part = [*part, f"trace[n] = {x}.max()"]
        if not nested and rng.random() < 0.15:
            part = [f"if n {rng.choice(['% 5 == 3', '< 4', '% 2'])}:", *self._indented(part)]
        return [*part, *update] if rng.random() < 0.4 else [*update, *part]
