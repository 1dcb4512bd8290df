"""The table of what compiles is true."""

import re

import pytest
from oracle import ROOT

SETUP = """
import math, types
rng = np.random.default_rng(0)
u, v, x, y = rng.random((11, 12)), rng.random((11, 12)), rng.random(12), rng.random(12)
z, k, mask, idx = x + 1j * y, np.arange(5), u > 0.5, np.array([4, 0, 4, -3])
t, log, model, fields = 0, [], types.SimpleNamespace(u=u.copy()), {"u": v.copy()}
"""
PAGE = (ROOT / "docs/what-compiles.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| [^|]+ \| (`.*`) \| (compiled|NumPy).* \|$", PAGE, re.MULTILINE)
EXAMPLES = [(example, runs) for cell, runs in ROWS for example in re.findall(r"`([^`]+)`", cell)]


def test_the_table_was_found():
    assert len(ROWS) == PAGE.count("| compiled") + PAGE.count("| NumPy |") > 20


@pytest.mark.parametrize(("example", "runs"), EXAMPLES)
def test_example(matches_numpy, example, runs):
    cell = f"for n in range(3):\n    {example}\n    y += 1\n"
    report = matches_numpy(cell, SETUP, strict=runs == "compiled", rtol=1e-14)
    assert bool(report.fallbacks) == (runs == "NumPy")
