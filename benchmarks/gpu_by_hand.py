"""The launches of `gpu_by_hand.cu`, as one CUDA graph for a whole run.

Each workload's function yields those of a step: a kernel, its threads, and its arguments. An array goes by
its name. `swap` exchanges two names, and `u_next` starts as a copy of `u`.
"""

from pathlib import Path

import numpy as np

from stencil_nb.compile.backends.cuda.devices.protocol import Call

THREADS = 256


def jacobi2d(v, t, swap):
    yield "step", v["n"] ** 2, "u", "u_next"
    swap("u", "u_next")


def heat3d(v, t, swap):
    yield "step", v["n"] ** 3, "T", "T2", "Ci"
    swap("T", "T2")


def heat3d_fluxes(v, t, swap):
    yield "step", v["n"] ** 3, "T", "T_next", "Ci"
    swap("T", "T_next")


def acoustic3d(v, t, swap):
    yield "velocities", v["n"] ** 3, "P", "Vx", "Vy", "Vz"
    yield "pressure", v["n"] ** 3, "P", "Vx", "Vy", "Vz"


def gray_scott(v, t, swap):
    yield "step", v["n"] ** 2, "U", "U_next", "V", "V_next"
    swap("U", "U_next")
    swap("V", "V_next")


def flame(v, t, swap):
    yield "step", v["n"] ** 2, "T", "T_next", "fuel"
    swap("T", "T_next")


def wave_loops(v, t, swap):
    yield "step", v["n"] ** 2, "old", "now", "new", "speed2", "source", "trace", t
    swap("old", "now")
    swap("now", "new")


def red_black(v, t, swap):
    for colour in (0, 1):
        yield "relax", v["n"] * (v["n"] // 2 + 1), "u", "f", colour


def cavity_small(v, t, swap):
    for _ in range(v["sweeps"]):
        yield "sweep", v["n"] ** 2, "psi", "psi_next", "w"
        swap("psi", "psi_next")
    yield "walls", v["n"] ** 2, "psi", "w"
    yield "advect", v["n"] ** 2, "w", "w_next", "psi"
    swap("w", "w_next")


def launches(step, variables):
    """Those of the whole run, with the memories that they mean. And the memory that each name ends with."""
    places, found = {}, []

    def swap(one, other):
        places[one], places[other] = places.get(other, other), places.get(one, one)

    for t in range(variables["nt"]):
        for kernel, threads, *arguments in step(variables, t, swap):
            found.append((kernel, -(-threads // THREADS), [places.get(each, each) for each in arguments]))
    return found, places


def contender(name, hardware, start, fields):
    """A function that runs the workload and returns the device's seconds. None if it has no kernel."""
    if name not in globals():
        return None
    planned, places = launches(globals()[name], start)
    numbers = {key.upper(): value for key, value in start.items() if type(value) in (int, float)}
    defined = [f"#define {name}", *(f"#define {key} {value!r}" for key, value in numbers.items())]
    source = "\n".join([*defined, Path(__file__).with_suffix(".cu").read_text(encoding="utf-8")])
    kernels = hardware.load(source, sorted({kernel for kernel, _, _ in planned}), False)
    arrays = {each for _, _, arguments in planned for each in arguments if isinstance(each, str)}

    def run(variables):
        memories = {each: hardware.upload(variables[each.removesuffix("_next")]) for each in arrays}
        values = {each: np.uint64(memory.address) for each, memory in memories.items()}
        calls = [
            Call(kernels[kernel], blocks, THREADS, tuple(values.get(a) or np.int32(a) for a in arguments))
            for kernel, blocks, arguments in planned
        ]
        seconds = hardware.timed(hardware.record(calls))
        for field in fields:
            hardware.download(memories[places.get(field, field)], variables[field])
        return seconds

    return run
