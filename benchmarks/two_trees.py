"""This checkout's time on Numba, over another's. Usage: two_trees.py OTHER_CHECKOUT [WORKLOAD ...]

Each checkout runs in a process of its own, and the two take turns. Where a process's arrays lie can change
its speed by a tenth, so the processes are started several times. Tuning is off, so that both use one tiling.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from stencil_nb.bench.cell_files import WORKLOADS

STARTS, ROUNDS = 4, 6
WORKER = """
import sys, time, zlib, numpy as np, stencil_nb
from stencil_nb.bench.cell_files import workload

cell, namespace = workload(sys.argv[1])
for _ in sys.stdin:
    variables = namespace()
    fields = [name for name, value in variables.items() if isinstance(value, np.ndarray)]
    start = time.perf_counter()
    stencil_nb.run(cell, variables, "numba", schedule="tune=off")
    seconds = time.perf_counter() - start
    print(seconds, sum(zlib.crc32(np.ascontiguousarray(variables[name])) for name in fields), flush=True)
"""


def start(tree, name):
    command, environment = [sys.executable, "-P", "-c", WORKER, name], os.environ | {"PYTHONPATH": str(tree)}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True, bufsize=1)


def run_once(worker):
    worker.stdin.write("\n")
    seconds, checksum = worker.stdout.readline().split()
    return float(seconds), checksum


def ratios(other, name):
    for _ in range(STARTS):
        with start(other, name) as theirs, start(Path(__file__).resolve().parents[1], name) as ours:
            run_once(theirs)
            run_once(ours)
            for number in range(ROUNDS):
                found = {worker: run_once(worker) for worker in (theirs, ours)[:: (-1) ** number]}
                assert found[ours][1] == found[theirs][1], f"the answers of {name} differ"
                yield found[ours][0] / found[theirs][0]


if __name__ == "__main__":
    for name in sys.argv[2:] or WORKLOADS:
        low, median, high = statistics.quantiles(ratios(Path(sys.argv[1]).resolve(), name))
        print(f"| `{name}` | {median:.2f} ({low:.2f} to {high:.2f}) |", flush=True)
