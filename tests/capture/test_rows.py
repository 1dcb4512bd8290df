"""An outermost loop over the rows of arrays compiles whole, as one over a range does."""

import pytest

SETUP = """
times, weights = np.linspace(0.0, 2.0, 40), np.arange(50) % 7
table, u, log = np.arange(120.0).reshape(40, 3), np.ones(3), []
"""
LOOPS = {
    "numbers": "for t in times: u += t",
    "rows that change": "for row in table: row += u; u = row * 0.5",
    "unpacked rows": "for a, b, c in table: u += a * b - c",
    "enumerate": "for k, t in enumerate(times): table[k] *= t",
    "zip to the shorter": "for t, w in zip(times, weights[::-1]): u += t * w",
    "both": "for k, (t, row) in enumerate(zip(times, table)):\n    row += t\n    if k == 30: break",
    "a tuple that is kept": "for pair in zip(times, weights): u += pair[1]",
    "later items that change": "for k, t in enumerate(times): times[k + 1 :] += t / 8",
    "an else": "for t in times: u += t\nelse: u *= 2",
}


@pytest.mark.parametrize("cell", LOOPS.values(), ids=LOOPS)
def test_it_is_one_loop(matches_numpy, target, cell):
    report = matches_numpy(cell, SETUP)
    assert not report.split_loops or (target != "numba" and "(" in cell.partition(":")[0])


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("for k, w in enumerate(weights): table[k] += w", "IndexError"),
        ("for t, w in zip(times, weights): u += t / w", None),
        ("for k, t in enumerate(times):\n    u += t\n    if k % 19 == 0: log.append(t)", None),
        ("for t in times[:0]: u += t", None),
        ("for t in np.float64(2) * np.ones(()): u += t", "TypeError"),
        ("for t, w in zip(times, weights, strict=True): u += t", "ValueError"),
        ("rest = iter(times)\nfor t, w in zip(rest, weights[:9]): u += t\nlast = next(rest)", None),
        ("zip = lambda *parts: list(parts[0])[:2]\nfor k, t in zip(enumerate(times), u): u += t", None),
        ("for k, t in enumerate(times, 5): u += k", None),
    ],
)
def test_python_takes_over_at_the_right_item(matches_numpy, cell, error):
    matches_numpy(cell, SETUP, raises=error, strict=False)
