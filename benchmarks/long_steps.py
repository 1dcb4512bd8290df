"""Time steps of any length whose statements differ in structure, so that none is compiled for another."""

import random

import numpy as np

FIELDS = [f"f{number}" for number in range(8)]
_SLICES = {-2: ":-4", -1: "1:-3", 0: "2:-2", 1: "3:-1", 2: "4:"}
_OF_ONE = ["np.sqrt(1 + {}**2)", "np.exp(-abs({}))", "abs({})", "0.3 * {}", "(c - {})", "{} / dx"]
_OF_TWO = [
    *["({} + {})", "({} - {})", "({} * {})"] * 3,
    "{} / (2.5 + abs({}))",
    "np.minimum({}, {})",
    "np.maximum({}, {})",
    "np.where({} > c, {}, 0.1)",
]


class _Step:
    def __init__(self, ndim, seed):
        self.ndim, self.random = ndim, random.Random(seed)
        self.temporaries, self.scalars = [], ["dt"]

    def field(self, axis=0, shift=0):
        indices = (_SLICES[shift * (k == axis)] for k in range(self.ndim))
        return f"{self.random.choice(FIELDS)}[{', '.join(indices)}]"

    def expression(self, leaves):
        draw = self.random
        if leaves > 1:
            left = draw.randrange(1, leaves)
            text = draw.choice(_OF_TWO).format(self.expression(left), self.expression(leaves - left))
        elif self.temporaries and draw.random() < 0.2:
            text = draw.choice(self.temporaries[-3:])
        else:
            text = self.field(draw.randrange(self.ndim), draw.choice([-2, -1, -1, 0, 1, 1, 2]))
        return draw.choice(_OF_ONE).format(f"({text})") if draw.random() < 0.15 else text

    def boundary(self):
        draw = self.random
        axis, (edge, inside) = draw.randrange(self.ndim), draw.choice([(0, 1), (-1, -2)])
        field, other = draw.sample(FIELDS, 2)
        at, near = (f"[{':, ' * axis}{index}]" for index in (edge, inside))
        forms = [f"{field}{near}", f"c - {field}{near}", f"0.5 * ({field}{near} + {other}{at})"]
        return f"{field}{at} = {draw.choice(forms)}"

    def statement(self, number):
        draw, kind = self.random, number % 15
        value = self.expression(draw.randint(2, 6))
        if kind in (4, 9):
            return self.boundary()
        if kind == 14:
            self.scalars.append(f"s{number}")
            return f"s{number} = dt / (1 + np.abs({value}).{draw.choice(['max', 'min', 'mean'])}())"
        if kind % 2:
            self.temporaries.append(f"t{number}")
            return f"t{number} = {value}"
        return f"{self.field()} {draw.choice('+-')}= {draw.choice(self.scalars[-2:])} * {value}"


def long_step(statements, ndim, seed=0):
    """A cell, and a function that makes its variables."""
    step = _Step(ndim, seed)
    cell = "\n    ".join(["for n in range(2):", *map(step.statement, range(statements))])

    def namespace():
        fields = np.random.default_rng(seed).random((len(FIELDS), *[{2: 64, 3: 16}[ndim]] * ndim))
        return dict(zip(FIELDS, map(np.copy, fields), strict=True), np=np, c=0.4, dt=1e-3, dx=1.5)

    return cell, namespace
