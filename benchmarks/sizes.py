"""How time for each cell depends on the grid's size, and how much memory a run takes beyond its arrays."""

import argparse
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from harness import (
    Stopwatch,
    built_once,
    describe_machine,
    fastest,
    ours,
    print_header,
    print_row,
    race,
    ratios,
    spread,
)
from peers import PEERS, in_c
from speed import FIELDS

import stencil_nb
from stencil_nb.bench.cell_files import workload

SIDES = (32, 50, 64, 128, 256, 300, 512, 1000, 1024, 2048, 3001, 4096, 8192)
RUN_SECONDS, PILOT_SECONDS, LEAST_STEPS = 0.3, 0.02, 32
# A workload, its axes, and two sides beyond the caches of which the second has ten times the cells.
TENFOLD = (("jacobi2d", 2, 2896, 9158), ("heat3d", 3, 200, 431))
# A race holds the workload's arrays, their starting values, the C loop's copies and the expected answer.
ARRAYS_HELD = {"jacobi2d": 6, "heat3d": 10}


def kernel_figure(file, name):
    """Bytes, from one of Linux's tables of memory."""
    return 1024 * int(re.search(rf"{name}:\s*(\d+) kB", Path(file).read_text())[1])


def fits(name, cells):
    return 8 * cells * ARRAYS_HELD[name] < kernel_figure("/proc/meminfo", "MemAvailable")


def nanoseconds(times, side, axes, steps):
    return [1e9 * seconds / (side - 2) ** axes / steps for seconds in times]


def seconds_for_a_step(contender, variables):
    def seconds_for(steps):
        contender.run(variables | {"nt": steps}, stopwatch := Stopwatch())
        return stopwatch.seconds

    steps = 2
    while (seconds := seconds_for(steps)) < PILOT_SECONDS or (again := seconds_for(steps)) < PILOT_SECONDS:
        steps *= 6
    return min(seconds, again) / steps


def race_at(side):
    cell, namespace = workload("jacobi2d", (side, LEAST_STEPS))
    namespace = built_once(namespace)
    start = namespace()
    loops = {"one thread": in_c.jacobi2d(start, threaded=False), "OpenMP": in_c.jacobi2d(start)}
    pilots = {name: seconds_for_a_step(loop, start) for name, loop in loops.items()}
    best = min(pilots.values())
    steps = max(LEAST_STEPS, round(RUN_SECONDS / best))
    # The pilot has warmed them up, and is good enough only to rule out one that is far behind.
    loops = {name: replace(loop, warm_ups=0) for name, loop in loops.items() if pilots[name] < 3 * best}
    rounds = 4 if steps * best < 2 * RUN_SECONDS else 3
    times = race({"ours": ours(cell), **loops}, lambda: namespace() | {"nt": steps}, ["u"], rounds)
    loop = fastest(times, loops)
    print_row(
        f"{side}²",
        str(steps),
        *(spread(nanoseconds(times[name], side, 2, steps)) for name in ("ours", loop)),
        loop,
        spread(ratios(times[loop], times["ours"])),
    )


def sweep():
    print_header("`jacobi2d`", "Steps", "Ours, ns a cell", "C, ns a cell", "The faster C", "Times C's speed")
    for side in SIDES:
        if fits("jacobi2d", side**2):
            race_at(side)
        else:
            print_row(f"{side}²", "too large for the free memory", *[""] * 4)


def race_both(name, axes, sides):
    contenders = {}
    for side in sides:
        cell, namespace = workload(name, (side, LEAST_STEPS))
        namespace = built_once(namespace)
        contenders[side] = replace(ours(cell), namespace=namespace)
        # C runs once, for its answer.
        loop = PEERS["C/OpenMP"].contender(name, namespace())
        contenders[f"C at {side}"] = replace(loop, namespace=namespace, most_rounds=0)
    times = race(contenders, None, FIELDS[name], 3)
    small, large = (nanoseconds(times[side], side, axes, LEAST_STEPS) for side in sides)
    return spread(small), spread(large), spread(ratios(large, small))


def tenfold():
    print_header("Workload", "Sides", "Smaller, ns a cell", "Larger, ns a cell", "Larger over smaller")
    for name, axes, *sides in TENFOLD:
        is_possible = fits(name, sum(side**axes for side in sides))
        figures = race_both(name, axes, sides) if is_possible else ("too large for the free memory", "", "")
        print_row(f"`{name}`", " and ".join(map(str, sides)), *figures)


def growth_in_memory(cache):
    """The bytes that a process's first full-sized run adds to its resident memory, and its arrays' own."""
    os.environ["STENCIL_NB_CACHE"] = cache
    # A tiny grid loads the compiler, whose memory does not grow with the arrays.
    cell, tiny = workload("heat3d_fluxes", (16, LEAST_STEPS))
    stencil_nb.run(cell, tiny(), "numba", strict=True)
    variables = workload("heat3d_fluxes")[1]()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, which the set-up's temporaries raised.
    before = kernel_figure("/proc/self/status", "VmRSS")
    stencil_nb.run(cell, variables, "numba", strict=True)
    return kernel_figure("/proc/self/status", "VmHWM") - before, variables["T"].nbytes + variables[
        "Ci"
    ].nbytes


def memory():
    print_header("`heat3d_fluxes` in a new process", "Its arrays, MB", "Peak beyond them, MB", "Share")
    with tempfile.TemporaryDirectory() as cache:
        for title in ("Empty cache", "Warm cache"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                extra, own = process.submit(growth_in_memory, cache).result()
            print_row(title, f"{own / 1e6:.0f}", f"{extra / 1e6:.1f}", f"{extra / own:.1%}")


def main():
    parts = {"sweep": sweep, "tenfold": tenfold, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    chosen = parser.parse_args().parts or parts
    if unknown := [name for name in chosen if name not in parts]:
        parser.error(f"no part is called {unknown[0]}: choose from {', '.join(parts)}")
    if not (Path("/proc/meminfo").exists() and PEERS["C/OpenMP"].is_installed()):
        parser.error("this benchmark needs Linux and gcc")
    describe_machine()
    for name in chosen:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
