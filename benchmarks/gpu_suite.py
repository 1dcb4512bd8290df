"""`make gpu`: the benchmark and the tests that need a GPU, from a bare checkout and within a time budget.

    python benchmarks/gpu_suite.py [--seconds 450] [--emulated]

It needs NumPy, Numba, JAX, CuPy and pytest, and installs nothing. Its tests of ranks are skipped
without mpi4py. The benchmark has the card to itself, and the tests then share it among several processes.
What does not fit is counted as not reached. A process that overruns is ended.
"""

import argparse
import collections
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS_SHARE, GRACE_SECONDS, MOST_PROCESSES = 0.5, 15, 8
HANG_SECONDS = 60
TESTS = [
    "tests/backends/cuda",
    "tests/end_to_end/test_cases.py",
    "tests/backends/mpi/test_gpu_ranks.py",
    "tests/runtime",
    "tests/end_to_end/test_random_programs.py",
    "tests/end_to_end/test_names.py",
    "tests/capture",
    "tests/passes",
    "tests/libraries",
    "tests/system",
]
"""The most telling first."""
STAND_INS = (
    "(test_shuffles and emulated) or (test_on_a_device and jacobi2d and not residual and (emulated or cpu))"
)


def start(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=ROOT, start_new_session=True, **options
    )


def wait_for(processes, deadline):
    """Their exit statuses. That of one which had to be ended is None."""
    try:
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        return [process.poll() for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def benchmark(seconds, is_emulated):
    """Whether nothing has failed."""
    stand_in = ["--emulated", "jacobi2d"] * is_emulated
    process = start("benchmarks/gpu.py", "--seconds", seconds - 2 * GRACE_SECONDS, *stand_in)
    (status,) = wait_for([process], time.monotonic() + seconds)
    if status is None:
        print(f"The benchmark was ended after {seconds:.0f} s.")
    return status == 0


def tests(deadline, is_emulated, folder):
    """Whether nothing has failed. `-m gpu` alone would leave out the long cells."""
    count = 1 if is_emulated else min(len(os.sched_getaffinity(0)), MOST_PROCESSES)
    chosen = [*TESTS[:2], "-k", STAND_INS] if is_emulated else [*TESTS, "-m", "gpu and (slow or not slow)"]
    last_start, processes = time.time() + deadline - time.monotonic() - GRACE_SECONDS, []
    for number in range(count):
        share = f"--share={number}/{count}", f"--until={last_start}", f"--outcomes={folder}/{number}.outcomes"
        with open(folder / f"{number}.log", "w") as log:
            plugins = "-p", "support.budget", "-p", "no:cacheprovider"
            processes.append(
                start("-m", "pytest", *plugins, *share, "-q", "--tb=short", *chosen, stdout=log, stderr=log)
            )
    statuses = wait_for(processes, deadline)
    lines = (
        line for path in folder.glob("*.outcomes") for line in path.read_text(encoding="utf-8").splitlines()
    )
    outcomes = dict(line.rsplit("\t", 1) for line in lines)
    for number, status in enumerate(statuses):
        if status:
            print((folder / f"{number}.log").read_text(encoding="utf-8", errors="replace")[-6000:])
    summarise(outcomes)
    ended = (folder / f"{number}.outcomes" for number, status in enumerate(statuses) if status is None)
    has_hung = any(not path.exists() or time.time() > path.stat().st_mtime + HANG_SECONDS for path in ended)
    return "passed" in outcomes.values() and not (any(statuses) or has_hung or "failed" in outcomes.values())


def summarise(outcomes):
    counts = collections.defaultdict(collections.Counter)
    for test, outcome in outcomes.items():
        is_a_case = "test_cases.py::test_on_a_device" in test
        other = "Ranks with GPUs" if "test_gpu_ranks.py" in test else "Other tests"
        counts[f"Cells on {'JAX' if 'jax:' in test else 'CuPy'}" if is_a_case else other][outcome] += 1
        if outcome in ("failed", "unfinished"):
            print(f"{outcome.upper()}: {test}")
    for group, counted in sorted(counts.items()):
        print(f"{group}: {', '.join(f'{count} {outcome}' for outcome, count in counted.most_common())}")


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=450, help="for everything")
    parser.add_argument(
        "--emulated", action="store_true", help="a little of each on the CPU, to test this script"
    )
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        paths = ROOT, ROOT / "tests", os.environ.get("PYTHONPATH", "")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, map(str, paths)))
        os.environ.setdefault("STENCIL_NB_CACHE", f"{folder}/cache")
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        look = "import sys, stencil_nb.compile.backends.cuda.availability as a; sys.exit(a.obstacle('') or 0)"
        if not options.emulated and wait_for([start("-c", look)], began + options.seconds / 4) != [0]:
            return "There is no GPU to use. To try this script without one: make gpu ARGS=--emulated"
        has_passed = benchmark(BENCHMARKS_SHARE * options.seconds, options.emulated)
        print()
        has_passed &= tests(began + options.seconds, options.emulated, Path(folder))
    print(f"\n{'Nothing failed' if has_passed else 'SOMETHING FAILED'}, in {time.monotonic() - began:.0f} s.")
    return not has_passed


if __name__ == "__main__":
    sys.exit(main())
