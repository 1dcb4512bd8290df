"""Cells as people write them, beside NumPy. Usage: everyday.py [everyday|others] [ROUNDS]

Each round has a new process, and a cache that has seen one unrelated cell. *Cold* is the cell's first run, at
the default target, straight after an empty cell. *Warm* is the better of two later runs on Numba.
"""

import contextlib
import io
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import stencil_nb
from stencil_nb.bench.cell_files import load

UNRELATED = (
    "import numpy, stencil_nb; stencil_nb.run('for _ in range(3): k[1:] += 1', {'k': numpy.ones(9)}, 'numba')"
)
LIBRARY_ALONE = {
    "noisy_interface": "for _ in range(15_000): rng.standard_normal(out=phi)",
    "spectral_vorticity": "for _ in range(4 * steps): rfft2([irfft2(w) for _ in range(4)][0])",
    "beads_with_thermal_kicks": "for _ in range(25_000): np.random.randn(beads)",
    "split_step_soliton": "for _ in range(2 * 9000): fft.ifft(fft.fft(field))",
}
"""A cell's draws or transforms, with nothing else."""


def numbers(value):
    if isinstance(value, dict | list | tuple):
        return [
            array
            for part in (value.values() if isinstance(value, dict) else value)
            for array in numbers(part)
        ]
    return [value] if isinstance(value, np.ndarray | np.number | float | int) else []


def require_equal(got, want, tolerance):
    for name in want.keys() - {"__builtins__"}:
        for ours, numpys in zip(numbers(got[name]), numbers(want[name]), strict=True):
            allowed = tolerance and tolerance * np.abs(numpys).max()
            np.testing.assert_allclose(ours, numpys, rtol=0, atol=allowed, err_msg=name)


def once(path):
    cell, namespace = load(path)
    tolerance = float((re.findall(r"rtol=(\S+)", path.read_text()) or [0])[0])

    def timed(source, target=None):
        variables = namespace()
        with contextlib.redirect_stdout(io.StringIO()):
            start = time.perf_counter()
            stencil_nb.run(source, variables, target) if target else exec(source, variables)
            return time.perf_counter() - start, variables

    def checked(target):
        seconds, got = timed(cell, target)
        require_equal(got, want, tolerance)
        return seconds

    before, want = timed(cell)
    stencil_nb.run("pass", {})
    cold = checked("auto")
    numpy = min(before, timed(cell)[0])
    warm = min([checked("numba") for _ in range(3)][1:])
    alone = timed(LIBRARY_ALONE[path.stem])[0] if path.stem in LIBRARY_ALONE else None
    print(
        json.dumps(
            {"numpy": numpy, "cold": numpy / cold, "warm": numpy / warm, "bound": alone and numpy / alone}
        )
    )


def in_a_process(arguments, cache):
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | {"STENCIL_NB_CACHE": cache})


def main(folder="everyday", rounds="3"):
    from harness import describe_machine, print_header, print_row, spread  # It imports Numba, which is slow.

    describe_machine()
    print_header("Cell", "NumPy, s", "Cold, times NumPy's speed", "Warm", "Its library calls alone")
    medians = {"cold": [], "warm": []}
    with tempfile.TemporaryDirectory() as primed:
        in_a_process(["-c", UNRELATED], primed)
        for path in sorted((Path(__file__).parent / "cells" / folder).glob("*.py")):
            runs = []
            for _ in range(int(rounds)):
                with tempfile.TemporaryDirectory() as place:
                    cache = shutil.copytree(primed, f"{place}/cache")
                    runs.append(json.loads(in_a_process([__file__, "once", path], cache)))
            figures = {key: [run[key] for run in runs if run[key]] for key in runs[0]}
            print_row(f"`{path.stem}`", *(spread(values) if values else "" for values in figures.values()))
            for key, found in medians.items():
                found.append(statistics.median(figures[key]))
    print_row(
        "Geometric mean", "", *(f"{statistics.geometric_mean(found):.3g}" for found in medians.values()), ""
    )


if __name__ == "__main__":
    once(Path(sys.argv[2])) if sys.argv[1:2] == ["once"] else main(*sys.argv[1:])
