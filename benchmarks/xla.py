"""The `jax:cpu` target, transfers included. Usage: xla.py speed|exactness|patterns|devices [WORKLOAD ...]

`speed` races it with the plain `jax.jit` transcription and C/OpenMP. `patterns` undoes one choice at a time.
`exactness` races the default with `fast_math`, which shows what NumPy's rounding costs.
`devices` races two forced host devices with one. They share the cores, so it shows what slabs cost.
"""

import os
import statistics
import sys

import jax
import plain_jax
from harness import describe_machine, race, ratios, spread
from peers import PEERS
from speed import FIELDS

import stencil_nb
from stencil_nb.bench.cell_files import workload

ALTERNATIVES = {
    "writes=select": ["cavity_small"],
    "writes=update": ["heat3d", "jacobi2d", "flame"],
    "writes=scatter": ["heat3d", "jacobi2d"],
    "stepped=update": ["red_black"],
    "stepped=scatter": ["red_black"],
    "boundaries=merged": ["jacobi2d", "navier_stokes3d"],
    "rolls=concatenate": ["gray_scott"],
    "unroll=off": ["heat3d", "jacobi2d", "wave_loops"],
    "barriers=off": ["heat3d", "navier_stokes3d"],
    "donate=off": ["heat3d"],
    "hoist=on": ["heat3d"],
}


def ours(cell, setting="", fast_math=False):
    def run(variables):
        os.environ["STENCIL_NB_XLA"] = setting
        # A cell keeps its compiled code, so each setting needs a cell of its own.
        stencil_nb.run(f"{cell}\n# {setting}", variables, "jax:cpu", strict=True, fast_math=fast_math)

    return run


def speed(names):
    print("| Workload | Time | Times plain `jax.jit`'s speed | Times C/OpenMP's |\n|---|---|---|---|")
    for name in names:
        cell, namespace = workload(name)
        contenders = {"plain": plain_jax.contender(name), "ours": ours(cell)}
        if name in PEERS["C/OpenMP"].workloads:
            contenders["C"] = PEERS["C/OpenMP"].contender(name, namespace())
        times = race(contenders, namespace, FIELDS[name], 10 if name in ("heat3d", "cavity_small") else 4)
        columns = [
            spread(ratios(times[peer], times["ours"])) if peer in times else "" for peer in ("plain", "C")
        ]
        print(f"| `{name}` | {spread(times['ours'], ' s')} | {' | '.join(columns)} |", flush=True)


def exactness(names):
    print("| Workload | Time with `fast_math` | Default time, over that |\n|---|---|---|")
    for name in names:
        cell, namespace = workload(name)
        times = race({"exact": ours(cell), "fast": ours(cell, fast_math=True)}, namespace, FIELDS[name], 8)
        columns = spread(times["fast"], " s"), spread(ratios(times["exact"], times["fast"]))
        print(f"| `{name}` | {' | '.join(columns)} |", flush=True)


def patterns(names):
    found = {setting: [] for setting in ALTERNATIVES}
    for name in names:
        cell, namespace = workload(name)
        settings = [setting for setting, affected in ALTERNATIVES.items() if name in affected]
        if settings:
            times = race(
                {setting: ours(cell, setting) for setting in ["", *settings]}, namespace, FIELDS[name], 3
            )
            for setting in settings:
                found[setting].append(f"`{name}` {statistics.median(ratios(times[setting], times[''])):.2f}")
    print("| Setting | Time, over that of the CPU's own choice |\n|---|---|")
    for setting, effects in found.items():
        if effects:
            print(f"| `{setting}` | {', '.join(effects)} |")


def devices(names):
    print("| Workload | One device | Time on two, over that | Arrays |\n|---|---|---|---|")
    for name in names:
        cell, namespace = workload(name)
        reports = {}

        def on(default, cell=cell, reports=reports):
            def run(variables):
                with jax.default_device(default):
                    reports[default] = stencil_nb.run(cell, variables, "jax:cpu", strict=True)

            return run

        times = race({1: on(jax.devices("cpu")[0]), 2: on(None)}, namespace, FIELDS[name], 4)
        is_cut = any("slabs" in kernel.schedule for kernel in reports[None].kernels)
        columns = spread(times[1], " s"), spread(ratios(times[2], times[1])), "cut" if is_cut else "not cut"
        print(f"| `{name}` | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "devices":
        jax.config.update("jax_num_cpu_devices", 2)
    describe_machine()
    print(f"JAX {jax.__version__}\n")
    commands = {"speed": speed, "exactness": exactness, "patterns": patterns, "devices": devices}
    commands[sys.argv[1]](sys.argv[2:] or sorted(FIELDS))
