"""`auto` against NumPy and Numba, each in a new process with an empty cache. Usage: auto.py [short|long]"""

import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stencil_nb
from stencil_nb.bench.cell_files import WORKLOADS, load

PROGRAMS = sorted((Path(__file__).parent.parent / "tests/cases/programs").glob("*.py"))
LONG_RUNS = [
    ("cavity_small", "41,120"),
    ("cavity_small", "41,1500"),
    ("cavity_small", "41,30000"),
    ("jacobi2d", "1024,80"),
    ("jacobi2d", "1024,800"),
    ("heat3d", "256,4"),
    ("heat3d", "256,40"),
    ("navier_stokes3d", "96,8"),
    ("wave_loops", "128,20"),
    ("wave_loops", "1024,10"),
]


def once(target, path, size):
    cell, namespace = load(Path(path), tuple(map(int, size.split(","))) if size else None)
    variables = namespace()
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        report = exec(cell, variables) if target == "plain" else stencil_nb.run(cell, variables, target)
        seconds = time.perf_counter() - start
    print(seconds, report.target if report else "numpy")


def cold(targets, path, size, rounds):
    """Each target's median time, and what the last of them ran on."""
    times = {target: [] for target in targets}
    for _ in range(rounds):
        for target in targets:
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, "once", target, str(path), size]
                environment = os.environ | {"STENCIL_NB_CACHE": cache}
                output = subprocess.check_output(command, env=environment, text=True)
            seconds, chosen = output.split()
            times[target].append(float(seconds))
    return *map(statistics.median, times.values()), chosen


def short():
    print("| Program | NumPy, ms | auto, ms | Over 1.2 times NumPy, ms |\n|---|---|---|---|")
    for path in PROGRAMS:
        plain, auto, _ = cold(("plain", "auto"), path, "", 5)
        print(
            f"| `{path.stem}` | {1e3 * plain:.1f} | {1e3 * auto:.1f} | {1e3 * (auto - 1.2 * plain):.0f} |",
            flush=True,
        )


def long():
    print("| Workload (size, steps) | NumPy, s | Cold Numba, s | auto, s | Chose | Over the better |")
    print("|---|---|---|---|---|---|")
    for name, size in LONG_RUNS:
        plain, numba, auto, chosen = cold(("plain", "numba", "auto"), WORKLOADS[name], size, 1)
        times = f"{plain:.2f} | {numba:.2f} | {auto:.2f}"
        print(
            f"| `{name}` ({size.replace(',', ', ')}) | {times} | {chosen} | {auto / min(plain, numba):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["once"]:
        once(*sys.argv[2:])
    else:
        for part in sys.argv[1:] or ("short", "long"):
            {"short": short, "long": long}[part]()
