"""Interleaved timing with checked answers."""

import ctypes
import platform
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numba
import numpy as np

from stencil_nb.compile.machine import usable_cores


def c_library():
    """The hand-written loops, compiled for this processor."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "peers.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, Path(__file__).with_name("peers.c"), "-o", library], check=True)
        return ctypes.CDLL(str(library))


def race(contenders, namespace, fields, rounds):
    """Seconds for each contender in each round. A first round warms up, and is checked against the first."""
    times, answers = {name: [] for name in contenders}, {}
    for number in range(rounds + 1):
        # The order alternates, or each contender would always be given the same physical pages.
        for name, contender in list(contenders.items())[:: -1 if number % 2 else 1]:
            variables = namespace()
            time.sleep(0.05)  # OpenMP's threads spin for a while after their work.
            start = time.perf_counter()
            contender(variables)
            seconds = time.perf_counter() - start
            if number:
                times[name].append(seconds)
            for field in fields:
                want = answers.setdefault(field, variables[field])
                tolerance = 1e4 * np.finfo(want.dtype).eps * np.abs(want).max()
                assert np.abs(variables[field] - want).max() <= tolerance, f"{name} gets {field} wrong"
    return times


def spread(values, unit=""):
    return f"{statistics.median(values):.3g}{unit} ({min(values):.3g} to {max(values):.3g})"


def ratios(numerators, denominators):
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def describe_machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = f"Python {platform.python_version()}, NumPy {np.__version__}, Numba {numba.__version__}"
    print(f"{model[1] if model else platform.machine()}, {usable_cores()} cores; {versions}\n")
