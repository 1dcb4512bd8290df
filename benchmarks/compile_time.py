"""How long a cell waits for the compiler. Each figure is the whole of a first run of two steps.

Every round has a new process and an empty cache, and checks its answers against NumPy's.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from long_steps import long_step

import stencil_nb
from stencil_nb.bench.cell_files import load
from stencil_nb.system.pacing import paced

ROUNDS = 5
SHALLOW_WATER = Path(__file__).with_name("cells") / "everyday/shallow_water.py"
EDIT = "S += dt * 0.1 * (C - S)", "S += dt * 0.1 * (C - S) * np.abs(C)"
UNRELATED = "for _ in range(3): k[1:] += 1"


def first_run(cell, namespace):
    """The seconds that it takes."""
    got, want = namespace(), namespace()
    start = time.perf_counter()
    stencil_nb.run(cell, got, "numba", strict=True)
    seconds = time.perf_counter() - start
    exec(cell, want)
    for name, value in want.items():
        if isinstance(value, np.ndarray):
            np.testing.assert_allclose(got[name], value, rtol=1e-12, atol=1e-12, err_msg=name)
    return seconds


def unrelated_run():
    return first_run(UNRELATED, lambda: {"k": np.arange(99)})


def hand_written_kernel():
    """The seconds that Numba takes for a parallel heat kernel, once it has compiled another."""
    import numba

    def heat(T2, T, Ci, c):
        for i in numba.prange(1, T.shape[0] - 1):
            for j in range(1, T.shape[1] - 1):
                for k in range(1, T.shape[2] - 1):
                    T2[i, j, k] = T[i, j, k] + c * Ci[i, j, k] * (
                        (T[i + 1, j, k] - 2 * T[i, j, k] + T[i - 1, j, k])
                        + (T[i, j + 1, k] - 2 * T[i, j, k] + T[i, j - 1, k])
                        + (T[i, j, k + 1] - 2 * T[i, j, k] + T[i, j, k - 1])
                    )

    for _ in range(2):
        old, new, start = np.ones((8, 8, 8)), np.zeros((8, 8, 8)), time.perf_counter()
        numba.njit(parallel=True)(heat)(new, old, old, 0.1)
        seconds = time.perf_counter() - start
        assert new.sum() == 6**3
    return seconds


def shallow_water():
    cell, namespace = load(SHALLOW_WATER, (256, 2))
    assert EDIT[0] in cell
    return {
        "from an empty cache, in a new process": first_run(cell, namespace),
        "after an edit of one line": first_run(cell.replace(*EDIT), namespace),
        "with other constants": first_run(cell.replace("0.1 *", "0.35 *"), namespace),
        "on another grid": first_run(cell, load(SHALLOW_WATER, (200, 2))[1]),
        "by hand": hand_written_kernel(),
    }


def statements(count, ndim, seed):
    """Seconds in all, in the compiler's own Python, and in the longest piece of that between two pauses."""
    from stencil_nb.compile.backends.numba.llvm import machine_code

    unrelated_run()
    object_code, in_llvm, marks = machine_code.object_code, [0.0], []

    def timed(*arguments):
        start = time.perf_counter()
        code = object_code(*arguments)
        in_llvm[0] += time.perf_counter() - start
        return code

    machine_code.object_code = timed
    with paced(lambda: marks.append(time.perf_counter() - in_llvm[0])):
        seconds = first_run(*long_step(count, ndim, seed))
    return seconds, marks[-1] - marks[0], max(np.diff(marks))


def first_use():
    return unrelated_run()


def in_new_process(function, *arguments, cache=None):
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
        environment = os.environ | {"STENCIL_NB_CACHE": cache or empty}
        return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def report():
    from harness import describe_machine, print_header, print_row, ratios, spread

    describe_machine()
    print_header("Statements", "Axes", "Each, ms", "Compiler's Python, ms", "Longest without a pause, ms")
    for count, ndim in [(30, 2), (30, 3), (100, 2), (100, 3), (300, 2)]:
        rounds = 1e3 * np.array([in_new_process(statements, count, ndim, seed) for seed in range(ROUNDS)])
        print_row(str(count), str(ndim), *(spread(list(column)) for column in (rounds / (count, count, 1)).T))

    print()
    print_header("Shallow water, thirty lines", "Seconds", "Over a hand-written `njit(parallel=True)` kernel")
    rounds = [in_new_process(shallow_water) for _ in range(ROUNDS)]
    for name in rounds[0]:
        seconds = [each[name] for each in rounds]
        print_row(name, spread(seconds), spread(ratios(seconds, [each["by hand"] for each in rounds])))

    print()
    print_header("A process's first cell, of one statement", "Seconds")
    print_row("empty cache", spread([in_new_process(first_use) for _ in range(ROUNDS)]))
    with tempfile.TemporaryDirectory() as cache:
        print_row("cached", spread([in_new_process(first_use, cache=cache) for _ in range(1 + ROUNDS)][1:]))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
    else:
        report()
