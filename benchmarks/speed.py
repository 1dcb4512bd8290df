"""The wall time of a warm `run`, against C/OpenMP and NumPy. Usage: speed.py [WORKLOAD ...]"""

import ctypes
import sys

from harness import c_library, describe_machine, race, ratios, spread

import stencil_nb
from stencil_nb.bench.cell_files import workload


def call(function, *args):
    def convert(arg):
        if isinstance(arg, int | float):
            return ctypes.c_int64(arg) if isinstance(arg, int) else ctypes.c_double(arg)
        return ctypes.c_void_p(arg.ctypes.data)

    function(*map(convert, args))


def heat3d_in_c(library, v):
    call(library.heat3d, *(v[name] for name in ("T", "T2", "Ci", "c", "n", "nt")))
    v["T"] = v["T2" if v["nt"] % 2 else "T"]


def wave_in_c(library, v):
    call(library.wave, *(v[name] for name in ("old", "now", "new", "speed2", "source", "trace", "n", "nt")))
    v["now"] = v[("now", "new", "old")[v["nt"] % 3]]


IN_C = {"heat3d": heat3d_in_c, "wave_loops": wave_in_c}
FIELDS = {
    "acoustic3d": ["P"],
    "cavity_small": ["psi", "w"],
    "flame": ["T"],
    "gray_scott": ["U", "V"],
    "heat3d": ["T"],
    "heat3d_fluxes": ["T"],
    "jacobi2d": ["u"],
    "navier_stokes3d": ["U", "P"],
    "red_black": ["u"],
    "wave_loops": ["now", "trace"],
}


def measure(name):
    cell, namespace = workload(name)
    reports = []
    if name in IN_C:
        library = c_library()
        peer, contender, rounds = "C/OpenMP", lambda v: IN_C[name](library, v), 20
    else:
        peer, contender, rounds = "NumPy", lambda v: exec(cell, v), 20 if name == "cavity_small" else 2
    contenders = {
        peer: contender,
        "ours": lambda v: reports.append(stencil_nb.run(cell, v, "numba", strict=True)),
    }
    times = race(contenders, namespace, FIELDS[name], rounds)
    throughput = [report.throughput for report in reports[1:]]
    columns = (
        spread(times["ours"], " s"),
        spread(throughput),
        peer,
        spread(ratios(times[peer], times["ours"])),
    )
    print(f"| `{name}` | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    describe_machine()
    print("| Workload | Time | T_eff, GB/s | Peer | Times the peer's speed |\n|---|---|---|---|---|")
    for each in sys.argv[1:] or FIELDS:
        measure(each)
