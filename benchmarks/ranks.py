"""Two MPI ranks against two threads. Usage: ranks.py [ROUNDS]"""

import sys

from harness import Contender, built_once, describe_machine, print_header, print_row, race, ratios, spread

import stencil_nb
from stencil_nb.bench.cell_files import workload

WORKLOADS = {"heat3d": "T", "jacobi2d": "u", "acoustic3d": "P", "gray_scott": "U"}


def by_report(cell, target, reports):
    """The report's run time leaves out the scatter and the gather, and keeps the calls to the ranks."""

    def run(variables, stopwatch):
        reports.append(stencil_nb.run(cell, variables, target, threads=2, strict=True))
        stopwatch.seconds = reports[-1].run_seconds

    return Contender(run, warm_ups=3)


def speed(rounds):
    print_header(
        "Workload", "2 threads", "2 ranks", "Ranks' speed over threads'", "Scatter and gather", "Halos"
    )
    for name, field in WORKLOADS.items():
        (cell, namespace), reports = workload(name), []
        contenders = {"threads": by_report(cell, "numba", []), "ranks": by_report(cell, "mpi:2", reports)}
        times = race(contenders, built_once(namespace), [field], rounds)
        print_row(
            f"`{name}`",
            *(spread(each, " s") for each in times.values()),
            spread(ratios(times["threads"], times["ranks"])),
            spread([report.transfer_seconds for report in reports[-rounds:]], " s"),
            reports[-1].kernels[0].distribution.partition("halos ")[2].partition(" of the")[0],
        )


if __name__ == "__main__":
    describe_machine()
    speed(*map(int, sys.argv[1:] or [7]))
