"""Random time loops over arrays of components. Numbers are small and whole, so every sum is exact."""

import random

_STATEMENTS = (
    "for q in range(Q): {a}[{q}] = np.roll({b}[{q}], c[q], axis=(0, 1))",
    "for q, (x, y) in enumerate(zip(cx, cy)): {a}[{q}] = np.roll(np.roll({a}[{q}], x, 0), -y, 1)",
    "for q, weight in enumerate(w): {a}[{q}] = weight * {s} - {b}[{q}]",
    "for q in reversed(range(Q)): {s} = ({s} + cx[q] * {a}[{q}]) % 7",
    "for q in range(Q): {a}[{q}][wall] = {b}[{back}][wall]",
    "for q, e in enumerate(c): {a}[{q}][1:-1] = {b}[{q}][1 + e[0] : N - 1 + e[0]]",
    "{s} = {a}.sum(axis={axis})",
    "{s}[:] = ({a} * {w}).sum(axis={axis}) % 5",
    "{s} = sum(np.roll({a}[{q}], -c[q, 1], 1) for q in range(Q))",
    "{a} = np.stack([{b}[{q}] + {s} for q in range(Q)], axis={axis})",
    "{a} = np.zeros_like({b})",
    "{a} = ({b} - {w} * {S}) % 9",
    "{a} -= {b} % 3",
    "{a}[...] = {b}[{opposite}]",
    "{a}[{opposite}] = {b} + 1",
    "{a}[{edge}] = {b}[{other_edge}]",
    "{a}[{one}] += {b}[{one}]",
    "{a}[{one}][{row}] = n",
    "{a}[{one}] = {s}",
    "{s}[{row}] = {a}[{one}][{row}]",
    "saved = {b}[{wall}]; {a} += 1; {a}[{wall}] = saved[{saved}]",
    "{a}[{interior}] += {b}[{shifted}] % 2",
    "{s}[wall] = {a}[{wall}].sum(axis={axis})",
    "{s} = sum(np.roll({a}[{one}], k, 1) for k in (-2, -1, 1, 2, 3)) % 7",
    "fields = [(x + y) % 5 for x, y in zip(fields, ({a}[{one}], {s}))]",
    "for k, x in enumerate(fields): fields[k] = np.roll(x, 1, k) + {s}",
    "{a}[{eastward}] = 1",
    "{a}, {b} = {b}, {a}",
    "total += {a}[{one}].sum() + {b}[{one}][2, 3]",
    "total += {a}.max()",
    "if n % 2: {a}[{one}] *= -1",
    "if {s}[1, 1] > 2: {s} = {a}[{one}] + 1",
)
_ENDINGS = ("", "", "", "if total > 9000: break", "s[0, at[n]] = 1", "cx[0] = n % 2", "back[0] = n % Q")


class Lattice:
    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self._count, self._is_last = rng.choice([2, 3, 5, 9]), rng.random() < 0.5
        lines = [self._statement() for _ in range(rng.randint(2, 7))] + [rng.choice(_ENDINGS)]
        self.cell = "\n    ".join([f"for n in range({rng.randint(1, 5)}):", *filter(None, lines)])
        self.setup = f"""
rng, Q = np.random.default_rng({seed}), {self._count}
N, M = {rng.choice([13, 17, 70])}, {rng.choice([12, 66])}
f, g = (rng.integers(0, 9, ({self._key("Q", "N, M")})).astype(float) for _ in range(2))
h = np.array(f + g, order="{rng.choice("CCCF")}")
s, t = (rng.integers(0, 9, (N, M)).astype(float) for _ in range(2))
c, w, back = rng.integers(-1, 2, (Q, 2)), rng.integers(1, 4, Q).astype(float), rng.permutation(Q)
fields = [s + 1, t + 1]
(cx, cy), wall, total, at = c.T, s > 6, np.float64(0), rng.integers(0, M + 3, 200)
"""

    def _key(self, component, grid=":, :"):
        return f"{grid}, {component}" if self._is_last else f"{component}, {grid}"

    def _statement(self):
        rng, key = self._rng, self._key
        a, b = rng.choices("ffgh", k=2)
        field, picks = rng.choice("st"), [rng.choices(range(-1, self._count), k=2) for _ in range(2)]
        return rng.choice(_STATEMENTS).format(
            a=a,
            b=b,
            s=field,
            S=f"{field}[..., None]" if self._is_last else field,
            w="w" if self._is_last else "w[:, None, None]",
            axis=-1 if self._is_last else 0,
            q=key("q"),
            back=key("back[q]"),
            one=key(rng.randrange(self._count)),
            opposite=key(rng.choice(["back", "::-1"])),
            edge=key(picks[0], "0, :"),
            other_edge=key(picks[1], "1, :"),
            row=rng.choice(["0", "-1", ":, 0", "1:-1"]),
            interior=key(":", "1:, :-1"),
            shifted=key(":", ":-1, 1:"),
            eastward=key("cx > 0", "0, :"),
            wall=key(":", "wall"),
            saved=key(rng.choice(["back", "::-1", ":"]), ":"),
        )
