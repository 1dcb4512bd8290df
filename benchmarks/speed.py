"""Race a warm `run` of each workload against its peers, and check that all get the same answer."""

import argparse
import importlib.util
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

from harness import (
    built_once,
    describe_machine,
    fastest,
    ours,
    print_header,
    print_row,
    race,
    ratios,
    spread,
    timed_whole,
)
from limits import limit_seconds
from peers import PEERS

from stencil_nb.bench.cell_files import workload

OURS, UNBLOCKED, NUMPY, C = "ours", "ours, no time blocking", "NumPy", "C/OpenMP"
FIELDS = {
    "jacobi2d": ["u"],
    "jacobi2d_residual": ["u", "sweeps"],
    "heat3d": ["T"],
    "heat3d_fluxes": ["T"],
    "acoustic3d": ["P", "Vx", "Vy", "Vz"],
    "red_black": ["u"],
    "wave_loops": ["now", "trace"],
    "gray_scott": ["U", "V"],
    "navier_stokes3d": ["U", "P"],
    "cavity_small": ["psi", "w"],
    "flame": ["T"],
}
NUMPY_IN_EVERY_ROUND = {"gray_scott", "navier_stokes3d", "cavity_small", "flame"}
MOST_UPDATES_IN_PYTHON_LOOPS = 10**6


@dataclass(frozen=True)
class Result:
    times: dict
    """Each contender's seconds, round by round."""
    effective_bytes: int
    limit: float
    """The seconds at our own stages' rate from the first cache."""

    def throughputs(self, contender):
        return [self.effective_bytes / seconds / 1e9 for seconds in self.times[contender]]

    def our_gain(self, contender):
        return ratios(self.times[contender], self.times[OURS])

    def fastest_peer(self):
        peers = [name for name in self.times if name not in (OURS, UNBLOCKED)]
        return fastest(self.times, peers) if peers else None


def contenders_for(name, size, reports):
    cell, namespace = workload(name, size)
    namespace = built_once(namespace)
    start = namespace()
    found = {OURS: ours(cell, reports), UNBLOCKED: ours(cell, schedule="depth=1")}
    for title, peer in PEERS.items():
        if name in peer.workloads and peer.is_installed():
            found[title] = peer.contender(name, start)
    if name != "wave_loops" or start["n"] ** 2 * start["nt"] <= MOST_UPDATES_IN_PYTHON_LOOPS:
        most_rounds = math.inf if name in NUMPY_IN_EVERY_ROUND else 1
        found[NUMPY] = timed_whole(lambda v: exec(cell, v), warm_ups=0, most_rounds=most_rounds)
    return {title: replace(contender, namespace=namespace) for title, contender in found.items()}


def measure(names, size, rounds):
    """One race, of workloads that have the same answer."""
    reports = {name: [] for name in names}
    contenders = {
        (name, title): contender
        for name in names
        for title, contender in contenders_for(name, size, reports[name]).items()
    }
    times = race(contenders, None, FIELDS[names[0]], rounds)
    return {
        name: Result(
            {title: seconds for (each, title), seconds in times.items() if each == name},
            reports[name][-1].effective_bytes,
            limit_seconds(name, size),
        )
        for name in names
    }


def results_of(names, size, rounds):
    for name in names:
        if name == "heat3d_fluxes":
            heat, fluxes = measure(["heat3d", name], size, rounds).values()
            # Whoever rewrites the fluxes for a peer writes heat3d.
            if (peer := heat.fastest_peer()) != NUMPY:
                shared = {OURS: None, UNBLOCKED: None, peer: heat.times[peer]}
                fluxes = replace(fluxes, times=shared | fluxes.times)
            yield from (("heat3d", heat), (name, fluxes))
        elif name != "heat3d" or "heat3d_fluxes" not in names:
            yield from measure([name], size, rounds).items()


def print_summary(name, result):
    peer = result.fastest_peer()
    print_row(
        f"`{name}`",
        spread(result.times[OURS], " s"),
        spread([result.limit], " s"),
        spread(result.throughputs(OURS)),
        spread(result.our_gain(UNBLOCKED)),
        *((peer, spread(result.our_gain(peer))) if peer else ("missing", "")),
    )


def print_peers(results):
    def cell(name, title):
        if title in results[name].times:
            return spread(results[name].our_gain(title))
        return "missing" if title in PEERS and name in PEERS[title].workloads else ""

    print("\nOur speed, over each peer's:\n")
    print_header("Workload", *PEERS, NUMPY)
    for name in results:
        print_row(f"`{name}`", *(cell(name, title) for title in (*PEERS, NUMPY)))
    if "heat3d_fluxes" in results:
        share = spread(ratios(results["heat3d"].times[OURS], results["heat3d_fluxes"].times[OURS]))
        print(f"\n`heat3d_fluxes` has {share} of the speed of our `heat3d`, whose fastest peer it shares.")
    for name, result in results.items():
        if C in result.times:
            share = spread(ratios(result.times[C], result.times[UNBLOCKED]))
            print(f"With `depth=1`, `{name}` has {share} of the speed of {C}.")
    versions = (f"{title} {peer.version()}" for title, peer in PEERS.items() if peer.is_installed())
    print(f"\nPeers: {', '.join(versions)}.")


def side_and_steps(text):
    found = re.fullmatch(r"(\d+),(\d+)", text)
    if not found or int(found[1]) < 4 or int(found[2]) < 1:
        raise argparse.ArgumentTypeError("give a side of at least 4 and at least one step, as in 256,32")
    return int(found[1]), int(found[2])


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(FIELDS))
    parser.add_argument("--rounds", type=int, default=5, metavar="N")
    parser.add_argument("--peer", action="append", choices=PEERS, help="may be repeated (default: all)")
    parser.add_argument("--size", type=side_and_steps, metavar="SIDE,STEPS")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in FIELDS]:
        parser.error(f"no workload is called {unknown[0]}: choose from {', '.join(FIELDS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs Matplotlib, which the `peers` extra installs")
    if arguments.chart and not arguments.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {arguments.chart.parent}")
    return arguments


def main():
    arguments = parse_arguments()
    for title in set(PEERS).difference(arguments.peer or PEERS):
        del PEERS[title]
    names = [name for name in FIELDS if name in (arguments.workloads or FIELDS)]
    describe_machine()
    print_header(
        "Workload",
        "Time",
        "From L1",
        "T_eff, GB/s",
        "Gain from time blocking",
        "Fastest peer",
        "Times its speed",
    )
    results = {}
    for name, result in results_of(names, arguments.size, arguments.rounds):
        print_summary(name, result)
        results[name] = result
    print_peers(results)
    if arguments.chart:
        import chart

        panels = {
            name: {title: result.throughputs(title) for title in result.times}
            for name, result in results.items()
        }
        chart.draw(panels, (OURS, UNBLOCKED), arguments.chart)


if __name__ == "__main__":
    main()
