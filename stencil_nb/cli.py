"""The arguments of `stencil-nb`, which is also `python -m stencil_nb`. The work is in `commands/`."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from stencil_nb.bench.cell_files import WORKLOADS
from stencil_nb.commands import CommandError, bench, doctor, lab, run
from stencil_nb.runtime.session.targets import Options, known, resolve
from stencil_nb.shared_flags import HELP, explained

_SETTINGS = ("target", "threads", "fast_math", "strict", "check", "schedule")
_schedule = explained(lambda text: Options(schedule=text).schedule)


def _count(text: str, least: int = 1) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least}")
    return int(text)


def _size(text: str) -> tuple[int, int]:
    side, _, steps = text.partition(",")
    if not steps:
        raise argparse.ArgumentTypeError("give the side of the grid and the steps, as in 512,100")
    return _count(side, 5), _count(steps)


def _lab(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "What follows -- goes to JupyterLab, as in: stencil-nb lab -- --no-browser --port=8890"
    parser.add_argument(
        "folder", nargs="?", type=Path, default="stencil-nb-lessons", help="default: %(default)s"
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.set_defaults(start=lambda given, rest: lab.lab(given.folder, given.copy_only, rest))


def _run(parser: argparse.ArgumentParser) -> None:
    def start(given: argparse.Namespace, rest: list[str]) -> int:
        settings = {name: value for name in _SETTINGS if (value := getattr(given, name))}
        return run.run(given.file, settings, given.quiet, given.output, rest)

    parser.epilog = "What follows -- goes to the script, as in: stencil-nb run heat.py -t numba -- --n 512"
    add = parser.add_argument
    add("file", help="a Python script, or a notebook that ends in .ipynb")
    add("-t", "--target", help="default: auto")
    add("--threads", type=_count, metavar="N", help=HELP["threads"])
    add("--fast-math", action="store_true", help=HELP["fast-math"])
    add("--strict", action="store_true", help=HELP["strict"])
    add("--check", action="store_true", help=HELP["check"])
    add("--schedule", type=_schedule, default="", help="for Numba, as in depth=8,tile=32")
    add("-q", "--quiet", action="store_true", help="show only what the code prints, and errors")
    add("-o", "--output", type=Path, metavar="FILE", help="save the notebook there, with its outputs")
    parser.set_defaults(start=start)


def _doctor(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-t", "--target", action="append", type=explained(known), help="may be repeated (default: all)")
    add("--timeout", type=_count, default=120, metavar="SECONDS", help="for each target (default: 120)")
    parser.set_defaults(start=lambda given, _: doctor.doctor(given.target or [], given.timeout))


def _bench(parser: argparse.ArgumentParser) -> None:
    def start(given: argparse.Namespace, _: list[str]) -> int:
        workloads, targets = given.workload or list(WORKLOADS), given.target or ["numba"]
        return bench.bench(workloads, targets, given.size, given.rounds, given.schedule)

    add = parser.add_argument
    add("-t", "--target", action="append", type=explained(resolve), help="may be repeated (default: numba)")
    add("-w", "--workload", action="append", choices=WORKLOADS, help="may be repeated (default: all)")
    add("--size", type=_size, metavar="SIDE,STEPS", help="default: each workload's own")
    add("--rounds", type=_count, default=3, help="timed runs of each (default: 3)")
    add("--schedule", type=_schedule, default="", help="for Numba, as in depth=1")
    parser.set_defaults(start=start)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stencil-nb", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, module, add_arguments in (
        ("lab", "copy the lessons to a folder, and open them", lab, _lab),
        ("run", "run a script or a notebook on a target", run, _run),
        ("doctor", "check this installation", doctor, _doctor),
        ("bench", "time the workloads", bench, _bench),
    ):
        command = commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(parser=command)
        add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    # argparse would give what follows `--` to our own positional arguments.
    end = words.index("--") if "--" in words else len(words)
    given, unknown = _parser().parse_known_args(words[:end])
    rest, receiver = words[end + 1 :], {"lab": "JupyterLab", "run": "the script"}.get(given.command)
    if unexpected := unknown if receiver else unknown + rest:
        hint = f". Arguments for {receiver} go after --" if receiver else ""
        given.parser.error(f"unrecognized arguments: {' '.join(unexpected)}{hint}")
    try:
        return given.start(given, rest)
    except CommandError as error:
        print(f"stencil-nb: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
