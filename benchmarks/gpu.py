"""Each workload on a GPU, beside a copy, `depth=1`, plain CuPy, plain JAX and a hand-written kernel.

    python benchmarks/gpu.py [--seconds 200] [--emulated] [WORKLOAD ...]

The contenders take turns, and every answer is checked. No transfer is in any time. A figure is a multiple of
the single-pass bound: the speed of a step that moves its arrays once, at the copy bandwidth.
"""

import argparse
import functools
import os
import statistics
import sys
import time

# JAX would otherwise take most of the card's memory, and keep it.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")

import gpu_by_hand
import jax
import numpy as np
import plain_jax
from harness import agree, built_once, print_header, print_row

import stencil_nb
from stencil_nb.bench.cell_files import workload
from stencil_nb.compile.backends.cuda import availability
from stencil_nb.system.background import worker

SIZES = {
    "jacobi2d": (8192, 240),
    "heat3d": (512, 96),
    "acoustic3d": (256, 240),
    "gray_scott": (8192, 120),
    "wave_loops": (4096, 480),
    "cavity_small": (41, 200),
    "heat3d_fluxes": (320, 240),
    "red_black": (4097, 240),
    "flame": (4096, 480),
    "navier_stokes3d": (192, 16),
}
"""The most telling first, since time may run out. A card with less bandwidth takes fewer steps."""
FULL_BANDWIDTH, MOST_ROUNDS, TINY = 2000, 3, (13, 5)
AIMS = {"jacobi2d": 3.0, "heat3d": 1.5}
OURS, UNBLOCKED, CUPY, JAX, BY_HAND = CONTENDERS = (
    "stencil_nb",
    "`depth=1`",
    "Plain CuPy",
    "Plain JAX",
    "By hand",
)
WAVE_IN_SLICES = """
for t in range(nt):
    curvature = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * now[1:-1, 1:-1]
    new[1:-1, 1:-1] = 2 * now[1:-1, 1:-1] - old[1:-1, 1:-1] + speed2[1:-1, 1:-1] * curvature
    new[n // 2, n // 2] += source[t]
    trace[t] = new[n // 3, n // 3]
    old, now, new = now, new, old
"""


def ours(cell, target, schedule, reports):
    def run(variables):
        reports.append(stencil_nb.run(cell, variables, target, strict=True, schedule=schedule))
        return reports[-1].run_seconds

    return run


def plain_cupy(cell, hardware, fields):
    """The cell itself, with CuPy for NumPy."""

    def run(variables):
        xp = hardware.in_library(lambda xp: xp)
        arrays = {key: value for key, value in variables.items() if isinstance(value, np.ndarray)}
        variables |= {key: xp.array(value) for key, value in arrays.items()} | {"np": xp}
        hardware.receive(())
        seconds = hardware.timed(lambda: hardware.in_library(lambda _: exec(cell, variables)))
        for field in fields:
            variables[field] = getattr(xp, "asnumpy", np.asarray)(variables[field])
        return seconds

    return run


def in_plain_jax(step, start, fields, device):
    numbers = {key: value for key, value in start.items() if type(value) in (int, float)}
    fixed = [key for key, value in start.items() if isinstance(value, np.ndarray) and key not in fields]

    @functools.partial(jax.jit, donate_argnums=1)
    def steps(others, state):
        return jax.lax.fori_loop(0, numbers["nt"], lambda t, state: step(numbers | others, t, *state), state)

    def run(variables):
        arguments = {key: variables[key] for key in fixed}, tuple(variables[key] for key in fields)
        arguments = jax.block_until_ready(jax.device_put(arguments, device, may_alias=False))
        began = time.perf_counter()
        results = jax.block_until_ready(steps(*arguments))
        seconds = time.perf_counter() - began
        variables |= zip(fields, map(np.asarray, results), strict=True)
        return seconds

    return run


class Race:
    """A contender that raises or gives a wrong answer drops out, and the others go on."""

    def __init__(self, name, size, target, hardware, jax_device):
        cell, namespace = workload(name, size)
        self.name, self._hardware, self._reset = name, hardware, built_once(namespace)
        start, step = self._reset(), getattr(plain_jax, name)
        self._fields = fields = step.__code__.co_varnames[2 : step.__code__.co_argcount]
        self.reports, self.troubles, self._answers = [], {}, {}
        self._runs = {
            UNBLOCKED: ours(cell, target, "depth=1", []),
            OURS: ours(cell, target, "", self.reports),
            CUPY: plain_cupy(WAVE_IN_SLICES if name == "wave_loops" else cell, hardware, fields),
            JAX: jax_device and in_plain_jax(step, start, fields, jax_device),
            BY_HAND: gpu_by_hand.contender(name, hardware, start, fields),
        }
        self.times = {contender: [] for contender, run in self._runs.items() if run}

    def _turn(self, contender):
        variables = self._reset()
        try:
            self._hardware.give_memory_back()
            seconds = self._runs[contender](variables)
        except Exception as error:
            self.troubles[contender] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            return None
        for field in self._fields:
            if field not in self._answers:
                self._answers[field] = contender, variables[field].copy()
            (first, want), got = self._answers[field], variables[field]
            may_round = (contender, first) != (OURS, UNBLOCKED)
            if not (np.array_equal(got, want) or (may_round and agree(got, want))):
                self.troubles[contender] = f"its {field} is not that of {first}"
        return seconds

    def run(self, deadline):
        """One round to warm up and one that counts, and more while there is time."""
        for number in range(MOST_ROUNDS + 1):
            began = time.monotonic()
            for contender in [c for c in self.times if c not in self.troubles][:: -1 if number % 2 else 1]:
                self.times[contender] += [self._turn(contender)][: bool(number)]
            if not number and OURS not in self.troubles:
                while worker.is_running:  # Tiles are compiled behind the first run, and timed in the next.
                    time.sleep(0.05)
                self._turn(OURS)
            elif number and 2 * time.monotonic() - began > deadline:
                break

    def seconds(self, contender):
        is_timed = contender in self.times and contender not in self.troubles
        return statistics.median(self.times[contender]) if is_timed else None


def report_on(race, size, bandwidth):
    """Print its row, and return the notes that follow the table."""
    notes = [f"FAILED: `{race.name}`, {who}: {trouble}" for who, trouble in race.troubles.items()]
    if not (seconds := race.seconds(OURS)):
        print_row(f"`{race.name}`", str(size[0]), "failed")
        return notes
    last, others = race.reports[-1], {who: race.seconds(who) for who in CONTENDERS}
    bound = last.effective_bytes / bandwidth / 1e9
    figures = [
        f"{bound / each:.3g}" if each else "failed" * (who in race.troubles) for who, each in others.items()
    ]
    print_row(
        f"`{race.name}`",
        str(size[0]),
        f"{1e6 * seconds / size[1]:.4g}",
        *figures,
        f"{last.transfer_seconds:.2g}",
    )
    if race.name in AIMS:
        verdict = "Met" if bound / seconds >= AIMS[race.name] else "Missed"
        notes.append(f"{verdict}: `{race.name}` at {AIMS[race.name]} times the bound.")
    rivals = [who for who in (UNBLOCKED, JAX) if others[who] and 1.03 * others[who] < seconds]
    notes += [f"Missed: `{race.name}` is slower than {who}." for who in rivals]
    return notes + [f"`{race.name}`: {kernel.schedule}" for kernel in last.kernels if kernel.schedule]


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(SIZES))
    parser.add_argument("--seconds", type=float, default=600, help="begin no workload that would end later")
    parser.add_argument("--emulated", action="store_true", help="tiny and on the CPU, to test this script")
    options = parser.parse_args()
    place, names = "emulated" * options.emulated, options.workloads or list(SIZES)
    if reason := availability.obstacle(place) or ", ".join(
        f"no workload {n}" for n in names if n not in SIZES
    ):
        parser.error(reason)
    jax.config.update("jax_enable_x64", True)
    hardware, notes, longest = availability.hardware(place), [], 0.0
    jax_device = next((d for d in jax.devices() if options.emulated or d.platform == "gpu"), None)
    bandwidth = hardware.copy_bandwidth() or hardware.properties.memory_bandwidth / 1e9
    if options.emulated:
        print("Emulated on the CPU: the answers are checked, and the figures mean nothing.\n")
    else:
        print(f"{hardware.name} ({hardware.architecture}) copies at {bandwidth:.0f} GB/s.\n")
    print_header("Workload", "n", "µs a step", *CONTENDERS, "Transfers, s")
    try:
        for number, name in enumerate(names):
            now, (n, steps) = time.monotonic(), SIZES[name]
            if (left := began + options.seconds - now) < longest / 2:
                notes.append(f"Not reached in {options.seconds:.0f} s: {', '.join(names[number:])}.")
                break
            size = (
                TINY if options.emulated else (n, int(steps * min(max(bandwidth / FULL_BANDWIDTH, 0.25), 1)))
            )
            race = Race(name, size, "cupy:emulated" if place else "cupy", hardware, jax_device)
            race.run(now + left * (1 + (name in AIMS)) / (len(names) - number + 1))
            notes += report_on(race, size, bandwidth)
            del race
            longest = time.monotonic() - now
    finally:
        print("", *notes, *["JAX finds no GPU."] * (not jax_device), sep="\n", flush=True)
    return any(note.startswith("FAILED") for note in notes)


if __name__ == "__main__":
    sys.exit(main())
