"""Time loops whose statements mostly go in step, with fills, step sizes from reductions, and long rows."""

import random


class AdaptiveSteps:
    """Values are unsigned integers that wrap round, so that one stale element spoils the answer for good."""

    may_fall_back = False

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.rank = rng.choice([2, 2, 3])
        self.shape = (
            rng.randint(9, 24),
            *[rng.randint(7, 12)] * (self.rank - 2),
            rng.choice([7, 18, 35, 141, 263]),
        )
        self.dtype, self.names, self.scalars = rng.choice(["u4", "u8"]), list("uvw"), ["3"]
        lines = [self._step_size() for _ in range(rng.choice([0, 1, 1, 2]))]
        lines += [self._statement() for _ in range(rng.randint(2, 6))]
        lines += [rng.choice(["pass", "u, v = v, u", f"w = {self.names[-1]}.copy()", "top = u.max()"])]
        self.cell = "\n    ".join([f"for n in range({rng.randint(2, 11)}):", *lines])

    def setup(self, shape):
        draw = f"np.random.default_rng(k).integers(0, 2**31, {shape}).astype('{self.dtype}')"
        return f"u, v, w = ({draw} for k in range(3))"

    def _inside(self, name, is_shifted=False):
        shifts = [
            self.rng.randint(-2, 2) * (is_shifted and self.rng.random() < 0.5) for _ in range(self.rank)
        ]
        return f"{name}[{', '.join(f'{2 + k}:{k - 2 or None}' for k in shifts)}]"

    def _sum(self, term):
        terms = (term(self.rng.choice(self.names)) for _ in range(self.rng.randint(1, 4)))
        return " + ".join(f"{self.rng.choice(self.scalars)} * {each}" for each in terms)

    def _step_size(self):
        name, operand = (
            f"dt{len(self.scalars)}",
            self.rng.choice(["u", "v", "speed", "(u ^ w)", self._inside("w")]),
        )
        self.scalars.append(name)
        line = f"{name} = {operand}.{self.rng.choice(['max', 'min'])}() | 1"
        if operand != "speed" or "speed" in self.names:
            return line
        self.names.append("speed")
        return f"speed = u * v // 7 + w * w // 5; {line}"

    def _statement(self):
        rng, field, new = self.rng, self.rng.choice("uvw"), f"t{len(self.names)}"
        is_shifted = rng.random() < 0.5
        stencil, whole = self._sum(lambda name: self._inside(name, is_shifted)), self._sum(str)
        kind = rng.randrange(7)
        if kind < 2:
            self.names.append(new)
            fill = rng.choice([f"{field}.copy()", "np.zeros_like(u)"])
            return (
                f"{new} = {fill}; {self._inside(new)} {rng.choice(['=', '+='])} {stencil}"
                if kind
                else f"{new} = {whole}"
            )
        return rng.choice(
            [
                f"{field} += {whole}",
                f"{field} = {whole}",
                f"{self._inside(field)} += {stencil}",
                f"{self._inside(field)} = {stencil}",
                f"{field} ^= np.roll({rng.choice(self.names)}, 1, {rng.randrange(self.rank)}) + {whole}",
            ]
        )
