"""What it costs to watch for floating-point errors. Usage: watching.py [WORKLOAD ...]"""

import sys

import numpy as np
from harness import built_once, describe_machine, print_header, print_row, race, ratios, spread, timed_whole
from speed import FIELDS

import stencil_nb
from stencil_nb.bench.cell_files import workload

ROUNDS = 21


def under(cell, mode):
    def run(variables):
        with np.errstate(all=mode, under="ignore"):
            stencil_nb.run(cell, variables, "numba", strict=True)

    return timed_whole(run, warm_ups=2)


def main(names):
    describe_machine()
    print_header("Workload", "Time when ignored", "Default time, over that")
    for name in names:
        cell, namespace = workload(name)
        contenders = {mode: under(cell, mode) for mode in ("ignore", "warn")}
        times = race(contenders, built_once(namespace), FIELDS[name], ROUNDS)
        print_row(f"`{name}`", spread(times["ignore"], " s"), spread(ratios(times["warn"], times["ignore"])))


if __name__ == "__main__":
    main(sys.argv[1:] or sorted(FIELDS))
