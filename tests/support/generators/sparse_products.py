"""Random products with SciPy's sparse matrices: every format, banded or not, with all kinds of entries."""

import random

_SETUP = """
import scipy.sparse as sp
rng = np.random.default_rng({seed})
rows, columns = {shape}
def make(shape, dtype):
    values = 9 * rng.random(shape) - 3
    return (values + 1j * rng.random(shape) if dtype[0] == 'c' else values).astype(dtype)
def banded(offsets, is_uniform):
    entries = make((len(offsets), 1 if is_uniform else columns), {dtype!r}) * np.ones(columns, {dtype!r})
    return sp.dia_array((entries, offsets), shape=(rows, columns))
def scattered(per_row):
    places = np.arange(rows).repeat(per_row), rng.integers(0, columns, np.sum(per_row))
    return sp.coo_array((make(len(places[0]), {dtype!r}), places), shape=(rows, columns))
def as_stored(entries):
    pointers = np.searchsorted(entries.row, np.arange(rows + 1))
    return sp.csr_array((entries.data, entries.col, pointers), shape=(rows, columns))
A = {matrix}
x, y = make({operand}, {operand_dtype!r}){view}, make(rows, {operand_dtype!r})
{spoil}
"""
_DTYPES = ["float64"] * 5 + ["float32", "float32", "int64", "int8", "complex128"]


class SparseProduct:
    """`cell` sets `v`. `is_exact` unless it has complex products."""

    def __init__(self, seed):
        rng = random.Random(seed)
        shape = rng.choice([[2 * rng.randint(4, 20)] * 2] * 2 + [[2 * rng.randint(4, 20) for _ in range(2)]])
        offsets = rng.sample(range(1 - shape[0], shape[1]), rng.randint(0, 2))
        offsets = list({*offsets, *rng.sample(range(-3, 4), rng.randint(1, 7))})
        matrix = rng.choice(
            [
                *[f"banded({offsets}, {rng.random() < 0.5})"] * 3,
                "scattered(rng.integers(2, 5, rows))",
                "as_stored(scattered(rng.integers(2, 5, rows)))",  # Unsorted, and with repeats.
                "scattered(rng.integers(0, 3, rows) ** 4)",
            ]
        )
        form = rng.choice(["csr"] * 3 + ["csc", "dia" if "banded" in matrix else "csr", "coo", "bsr"])
        kind, blocks = rng.choice(["matrix", "array"]), ", blocksize=(2, 2)" * (form == "bsr")
        dtype, operand_dtype = rng.choices(_DTYPES, k=2)
        self.is_exact = "complex128" not in (dtype, operand_dtype)
        products = ["A @ x", "A @ x", "A.dot(x)", "A.T @ y", "y @ A", "-A @ x", "2 * A @ x", "(A + A) @ x"]
        products += ["A.T @ (A @ x)", "A.T @ A @ x", *["A * x"] * 2 * (kind == "matrix")]
        changes = ["", "", "", "", "A.data *= 2", "A.data = A.data + 1"]
        product = rng.choice(products)
        change = rng.choice(changes) if product in ("A @ x", "A.dot(x)", "A * x") else ""
        self.cell = f"for n in range(3):\n    v = {product}\n    x += 1\n    y += 1\n    {change}\n"
        self.setup = _SETUP.format(
            seed=seed,
            shape=shape,
            dtype=dtype,
            matrix=f"sp.{form}_{kind}({matrix}{blocks})",
            operand=rng.choice(["columns"] * 4 + ["(columns, 1)", "(columns, 3)"]),
            operand_dtype=operand_dtype,
            view=rng.choice(["", "", "[::-1]"]),
            spoil="x[3] = y[0] = np.inf" * (operand_dtype[0] == "f" and self.is_exact and rng.random() < 0.4),
        )
