"""Random loops over slices whose lengths change. Numbers are small and whole, so every sum is exact."""

import random

SETUP = """
rng = np.random.default_rng(N)
x, y, z = (rng.integers(-4, 5, N).astype(float) for _ in range(3))
A = rng.integers(-3, 4, (N, N)).astype(float)
B = np.asfortranarray(rng.integers(-3, 4, (N, N)).astype(float))
P = rng.integers(-3, 4, (N, 3)).astype(float)
at = rng.integers(-N, N, N)
ptr = np.sort(rng.integers(0, N + 1, N + 2))
out = np.zeros(N)
"""
_CUTS = (
    *(":i", "i:", ":i + 1", "i + 1:", "1:i", "-i:", ":-i", "i::2", "i::-1", ":i:-2", "i:2 * i", "i:N - i"),
    *("ptr[i]:ptr[i + 1]", "max(0, i - 2):i + 3", "at[i]:", "i // 2:i", ":i:3"),
)
_VECTORS = (
    *("{v}[{s}]", "{v}[{s}]", "{v}[{s}][::-1]", "np.flip({v}[{s}])", "{M}[i, {s}]", "{M}[{s}, i]"),
    *("{v}[at[{s}]]", "({V} + {V})", "({V} * {n})", "np.abs({V})", "np.where({V} > 0, {V}, 1)"),
    *("({Q} @ {V})", "np.dot({V}, {Q})", "{Q}.sum(axis={a})", "P[{s}].max(axis=1)", "P[{s}][:, 1]"),
    *("(P[{s}] @ P[i])", "{V}.copy()", "np.ones_like({V})", "P[at[{s}], 2]", "{Q}.T[0]", "P[{s}].T[2]"),
)
_SQUARES = (
    *("{M}[{s}, {s}]", "{M}[{s}, {s}]", "{M}[{s}][:, {s}]", "{Q}.T", "np.outer({V}, {V})"),
    *("({Q} - {V})", "({V}[:, None] * {V})", "({Q} + {Q})"),
)
_NUMBERS = (
    *("{V}.sum()", "({V} @ {V})", "len({V})", "{Q}.size", "{Q}.sum()", "{V}.shape[0]", "{v}[i]"),
    *(
        "{V}[1:].sum()",
        "{V}[::2][:-1].sum()",
        "({V} > 0).any()",
        "({V} @ P[{s}])[1]",
        "P[{s}].sum(axis=0)[2]",
    ),
)
_RISKY_NUMBERS = ("{V}.max()", "{V}[-1]", "{V}[0]", "{Q}.min(axis={a}).sum()", "({V} + {v}[i:]).sum()")
_STATEMENTS = (
    *("{v}[{s}] = {V} % 5", "{v}[{s}] -= {V} % 3", "{M}[{s}, {s}] = {Q} % 4", "{M}[{s}, i] += {V} % 2"),
    *("{M}[{s}, {s}] -= {Q} % 2", "out[i] = {n}", "out[i] += {n}", "{v}[at[{s}]] = {V} % 5", "kept = {V}"),
    *("np.add.at({v}, at[{s}], {V} % 3)", "{v}[at[{s}]] += 1", "P[{s}] = {V}[:, None] % 3", "block = {Q}"),
    *("{v}[{s}][1:] = {n} % 3", "for item in {V}: out[i] += item", "P[i] = P[{s}].sum(axis=0) % 4"),
    *("view = {v}[{s}]; view += 1", "for p, q in zip({V}, {v}): out[i] -= p * q", "P[at[{s}]] = P[{s}] % 2"),
)


class _Holes:
    """Fills each hole of a template afresh, except for the slice, which a statement's operands share."""

    def __init__(self, rng, cut, depth):
        self.rng, self.cut, self.depth = rng, cut, depth

    def __getitem__(self, hole):
        rng = self.rng
        if hole in "svMa":
            return rng.choice({"s": [self.cut], "v": "xyz", "M": "AB", "a": "01"}[hole])
        forms = {"V": _VECTORS, "Q": _SQUARES, "n": _RISKY_NUMBERS if rng.random() < 0.1 else _NUMBERS}[hole]
        form = rng.choice(forms if self.depth else forms[:2])
        return form.format_map(_Holes(rng, self.cut, max(self.depth - 1, 0)))


def slicing_cell(seed):
    rng = random.Random(seed)
    lines = [
        rng.choice(_STATEMENTS).format_map(_Holes(rng, rng.choice(_CUTS), rng.randint(1, 2)))
        for _ in range(rng.randint(1, 3))
    ]
    loops = rng.choice([["for i in range(N):"], ["for sweep in range(2):", "for i in range(1, N - 1):"]])
    return "\n".join(
        ["    " * depth + loop for depth, loop in enumerate(loops)]
        + ["    " * len(loops) + line for line in lines]
    )
