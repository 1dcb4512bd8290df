"""`stencil-nb`, which is also `python -m stencil_nb`."""

import argparse
from collections.abc import Sequence

from stencil_nb.bench import table
from stencil_nb.bench.cell_files import WORKLOADS
from stencil_nb.compile.errors import TargetError
from stencil_nb.runtime.targets import Options, resolve


def _target(name: str) -> str:
    try:
        return resolve(name)
    except ValueError as reason:
        raise argparse.ArgumentTypeError(str(reason)) from None


def _schedule(text: str) -> str:
    try:
        return Options(schedule=text).schedule
    except ValueError as reason:
        raise argparse.ArgumentTypeError(str(reason)) from None


def _count(text: str, least: int = 1) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least}")
    return int(text)


def _size(text: str) -> tuple[int, int]:
    side, _, steps = text.partition(",")
    if not steps:
        raise argparse.ArgumentTypeError("give the side of the grid and the steps, as in 512,100")
    return _count(side, 5), _count(steps)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="stencil-nb")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help="time the workloads", description=table.__doc__)
    bench.add_argument(
        "-t", "--target", action="append", type=_target, help="may be repeated (default: numba)"
    )
    bench.add_argument(
        "-w", "--workload", action="append", choices=WORKLOADS, help="may be repeated (default: all)"
    )
    bench.add_argument("--size", type=_size, metavar="SIDE,STEPS", help="default: each workload's own")
    bench.add_argument("--rounds", type=_count, default=3, help="timed runs of each (default: 3)")
    bench.add_argument("--schedule", type=_schedule, default="", help="for Numba, as in depth=1")
    given = parser.parse_args(arguments)
    try:
        for row in table.rows(
            given.workload or list(WORKLOADS),
            given.target or ["numba"],
            given.size,
            given.rounds,
            given.schedule,
        ):
            print(row, flush=True)
    except (table.WrongAnswer, TargetError, MemoryError) as error:
        parser.exit(1, f"stencil-nb: {error}\n")
