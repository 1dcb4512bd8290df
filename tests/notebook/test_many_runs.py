"""The magic keeps nothing from one run of a cell to the next."""

import numpy as np
import pytest
from support.leaks import assert_flat

pytest.importorskip("IPython")

CELL = "%%stencil -t numba -q\nfor n in range(3):\n    u[1:-1] += c * (u[2:] - u[:-2])"


def test_a_thousand_runs_keep_memory_flat(shell):
    def run_again(number):
        shell.user_ns.update(u=np.ones(20_000), c=number / 1e4)
        shell.execution_count += 1
        shell.run_cell_magic("stencil", *CELL.removeprefix("%%stencil ").split("\n", 1))

    assert_flat(run_again)
