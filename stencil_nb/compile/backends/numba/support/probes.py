"""The native code that `calibration.py` times."""

from stencil_nb.compile.backends.numba.llvm.primitives import (
    Table,
    float64,
    grid,
    int64,
    tell,
    vectors,
    watch,
)


def relax(first: int64, rows: int64, columns: int64, repeats: int64) -> None:
    """A five-point stencil from one grid to the next, and back. Their margins are a row and 8 columns."""
    both = grid(float64, first, ((rows + 2) * (columns + 16), columns + 16, 1))
    for repeat in range(repeats):
        k = repeat & 1
        for i in range(1, rows + 1):
            for j in vectors(8, columns + 8):
                around = both[k, i - 1, j] + both[k, i + 1, j] + both[k, i, j - 1] + both[k, i, j + 1]
                both[1 - k, i, j] = 0.25 * around


def rally(ball: Table, first: int64, end: int64, spins: int64) -> None:
    """Two threads count up in turns. Each gives up after so many spins, since the other may have no core."""
    turn, spun = first, 0
    while turn < end and spun < spins:
        spun += 1
        if watch(ball, 0) == turn:
            tell(ball, 0, turn + 1)
            turn += 2
