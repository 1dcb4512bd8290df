"""Each workload's limit: the time that its own stages would take if all their data came from the first cache.

The workload runs once, with a stand-in for each stage's machine code. The stand-in counts the elements that
the stage is given. Now and then it also repeats the stage on small windows of them, which then stay in the
first cache, and notes the best rate, less the cost of the call. The other cores do arithmetic meanwhile,
since that may lower the clock. The limit shares the time at those rates evenly among the cores, so it allows
nothing for memory, dispatch, copies at the edges of tiles, or waiting. The run's results are spoilt.
"""

import argparse
import contextlib
import ctypes
import math
import threading
import time
from unittest import mock

import numpy as np
from harness import describe_machine, print_header, print_row

import stencil_nb
from stencil_nb.bench.cell_files import WORKLOADS, workload
from stencil_nb.compile.backends.numba import calibration, jit
from stencil_nb.compile.backends.numba.run import executable
from stencil_nb.compile.backends.numba.run.tables import Function
from stencil_nb.compile.backends.numba.support.table_layout import Part
from stencil_nb.system.machine import caches, default_threads

REPEAT = """def repeat(function: int64, tail: Table, sizes: Table, part: Table, record: Table, count: int64):
    for _ in range(count):
        call(function, tail, sizes, part, record)
"""
STAGE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
SECONDS_PER_TIMING = 2e-4
SURVEYS = 8
"""Of each stage, spread over its calls. Windows differ in how their addresses fall."""


class StandIn:
    def __init__(self, address, repeat):
        self._address, self._repeat, self._stage = address, repeat, STAGE(address)
        self._callback = STAGE(self._run)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._cells = self._calls = self._surveys = self._largest = 0
        self._seconds_per_cell = math.inf

    @property
    def seconds(self):
        return self._cells and self._cells * self._seconds_per_cell

    def _run(self, *tables):
        self._stage(*tables)
        part = (ctypes.c_int64 * Part.SLOTS).from_address(tables[2])
        cells = (part[Part.STOP] - part[Part.START]) * (part[Part.RIGHT] - part[Part.LEFT])
        self._cells, self._calls = self._cells + cells, self._calls + 1
        if cells > 1.5 * self._largest or (self._surveys < SURVEYS and self._calls >= 2**self._surveys):
            self._largest, self._surveys, whole = max(self._largest, cells), self._surveys + 1, part[:]
            self._survey(part, tables)
            part[:] = whole

    def _survey(self, part, tables):
        """A cell is one index along each of the two dimensions that the schedule cuts."""
        start, stop, left, right = (part[k] for k in (Part.START, Part.STOP, Part.LEFT, Part.RIGHT))
        part[Part.STOP] = start
        call = self._seconds(tables)
        for planes in sizes_up_to(stop - start):
            for columns in sizes_up_to(right - left):
                if planes * columns > caches()[0].size // 4:
                    break
                part[Part.STOP], part[Part.RIGHT] = start + planes, left + columns
                seconds = self._seconds(tables)
                # What is mostly the call would be mostly noise without it.
                seconds -= call if seconds > 4 * call else 0
                self._seconds_per_cell = min(self._seconds_per_cell, seconds / (planes * columns))
                if seconds > SECONDS_PER_TIMING / 10:  # Such a window is far beyond the first cache.
                    break

    def _seconds(self, tables):
        def timed(count):
            start = time.perf_counter()
            self._repeat(self._address, *tables, count)
            return (time.perf_counter() - start) / count

        count = math.ceil(SECONDS_PER_TIMING / timed(50))
        return min(timed(count), timed(count))


def sizes_up_to(most):
    return sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})


@contextlib.contextmanager
def other_cores_busy(count):
    done, (relax,) = threading.Event(), jit.compile_functions(["relax"])[0]

    def work():
        while not done.is_set():
            calibration.elements_a_second(relax, caches()[0].size // 2, 1 << 30)

    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


def limit_seconds(name, size=None, threads=None):
    """For the whole of a workload, on so many cores. By default on all."""
    threads, stand_ins = threads or default_threads(), []
    repeat = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(*jit.compile_functions([REPEAT])[0])

    def standing_in(address, sizes):
        stand_ins.append(StandIn(address, repeat))
        return Function(stand_ins[-1].address, sizes)

    cell, namespace = workload(name, size)
    variables = namespace()
    # A cell with a text of its own shares its build with no other run.
    cell += f"# {time.monotonic_ns()}\n"
    patched = mock.patch.object(executable, "Function", standing_in)
    with patched, np.errstate(all="ignore"), other_cores_busy(threads - 1):
        stencil_nb.run(cell, variables, "numba", threads=1, strict=True, schedule="tune=off")
    if not stand_ins:
        raise RuntimeError(f"{name} was not built afresh")
    return sum(each.seconds for each in stand_ins) / threads


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    names = parser.parse_args().workloads or list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]}: choose from {', '.join(WORKLOADS)}")
    describe_machine()
    print_header("Workload", "Time at the rate from L1")
    for name in names:
        print_row(f"`{name}`", f"{limit_seconds(name):.3g} s")


if __name__ == "__main__":
    main()
