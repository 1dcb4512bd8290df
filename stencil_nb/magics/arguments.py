"""The magic's first line."""

import argparse
import ast
import difflib
import keyword
import math
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError

from stencil_nb.runtime.background.slider_values import Range
from stencil_nb.runtime.session.listings import known_listing
from stencil_nb.runtime.session.targets import known, targets
from stencil_nb.shared_flags import HELP, explained
from stencil_nb.widgets.view import parse_axis, parse_colour_map

_MOST_STEPS = 10**9
_OTHER_NAMES = {"quiet": "-q", "output": "-o", "extent": "--axes", "colormap": "--cmap", "quiver": "--arrows"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(
            f"{message.rstrip('.')}{'' if message.endswith('?') else '.'} See %%stencil? for help."
        )


def _variable_name(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        hint = ": separate names with spaces" if "," in text else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not a variable name{hint}")
    return text


def _field(text: str) -> str:
    try:
        is_several = isinstance(ast.parse(text.strip(), mode="eval").body, ast.Tuple)
    except SyntaxError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a variable name or an expression in quotes"
        ) from None
    if is_several:
        raise argparse.ArgumentTypeError(f"{text!r} is not a variable name: separate names with spaces")
    return text.strip()


def _numbers(text: str, separator: str, example: str) -> tuple[str, list[Any]]:
    name, _, values = text.partition("=")
    try:
        numbers = [ast.literal_eval(value.strip()) for value in values.split(separator)]
    except (SyntaxError, ValueError):
        numbers = []
    if not numbers or not all(type(number) in (int, float) and abs(number) < math.inf for number in numbers):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form {example}")
    return _variable_name(name), numbers


def _slider(text: str) -> tuple[str, Range]:
    name, bounds = _numbers(text.removesuffix(":log"), ":", "nu=0.01:0.2 or nu=1e-4:1:log")
    if len(bounds) > 2:
        raise argparse.ArgumentTypeError(
            f"{text!r} has too many numbers. A slider takes no step, only its ends, as in nu=0.01:0.2"
        )
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise argparse.ArgumentTypeError(f"{text!r} needs a lower and a higher end, as in nu=0.01:0.2")
    ends = Range(bounds[0], bounds[1], text.endswith(":log"))
    if ends.is_logarithmic and not ends.excludes_zero:
        raise argparse.ArgumentTypeError(f"{text!r} reaches zero, which a logarithmic range cannot")
    return name, ends


def _steps_per_frame(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_STEPS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MOST_STEPS:,}")
    return int(text)


def _sweep(text: str) -> dict[str, list[Any]]:
    return dict([_numbers(text, ",", "n=64,128,256")])


_parser = _Parser(
    prog="%%stencil",
    add_help=False,
    allow_abbrev=False,
    formatter_class=lambda prog: argparse.HelpFormatter(prog, width=88),
)
_actions = [
    _parser.add_argument(
        "-t",
        "--target",
        help="auto, numpy, numba, jax[:PLATFORM], cupy[:N] or mpi[:N] (default: StencilMagics.target)",
    ),
    _parser.add_argument("--threads", type=int, metavar="N", help=HELP["threads"]),
    _parser.add_argument("--fast-math", action="store_true", help=HELP["fast-math"]),
    _parser.add_argument(
        "--schedule",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="override Numba's schedule, as in depth=8 tile=32, or turn a part off, as in fuse=off",
    ),
    _parser.add_argument("--strict", action="store_true", help=HELP["strict"]),
    _parser.add_argument("--check", action="store_true", help=HELP["check"]),
    _parser.add_argument(
        "--show",
        nargs="?",
        const="",
        type=explained(lambda text: text and known_listing(text)),
        metavar="TARGET",
        help="display the generated code: for this target, another, or a stage such as ir or hlo",
    ),
    _parser.add_argument(
        "--live",
        nargs="+",
        action="extend",
        type=_field,
        metavar="FIELD",
        help="plot these arrays, or expressions in quotes, and the throughput while the cell runs",
    ),
    _parser.add_argument(
        "--axes",
        nargs="+",
        action="extend",
        type=explained(parse_axis),
        metavar="NAME=FIRST:LAST",
        help="the coordinates along each of a field's axes, as in y[m]=0:1 x[m]=0:L, or arrays of them",
    ),
    _parser.add_argument(
        "--cmap",
        nargs="+",
        action="extend",
        type=explained(parse_colour_map),
        metavar="NAME",
        help="the colour map, such as viridis or RdBu_r, or one for each field",
    ),
    _parser.add_argument(
        "--arrows",
        nargs="+",
        type=_field,
        metavar="COMPONENT",
        help="draw a velocity on the first image, from its x and y components, and z in three dimensions",
    ),
    _parser.add_argument(
        "--panel", action="store_true", help="open the panel paused, to run in the background on a copy"
    ),
    _parser.add_argument(
        "--slider",
        nargs="+",
        action="extend",
        type=_slider,
        metavar="NAME=LOW:HIGH",
        help="a panel with a slider for each number; add :log for a logarithmic range",
    ),
    _parser.add_argument(
        "--pace", type=_steps_per_frame, metavar="N", help="a panel that plays N steps a frame"
    ),
    _parser.add_argument(
        "--compare",
        nargs="*",
        type=explained(known),
        metavar="TARGET",
        help="time NumPy and these targets (default: all)",
    ),
    _parser.add_argument(
        "--sweep",
        type=_sweep,
        metavar="NAME=A,B,...",
        help="compare at each value of a variable, such as the grid's size",
    ),
    _parser.add_argument(
        "-o", dest="output", type=_variable_name, metavar="NAME", help="store the report in NAME"
    ),
    _parser.add_argument(
        "-q", dest="quiet", action="store_true", help="display neither progress nor the report"
    ),
]
_OPTIONS = [option for action in _actions for option in action.option_strings]


def options_help() -> str:
    return _parser.format_help()


def parse_arguments(line: str) -> argparse.Namespace:
    """Raise UsageError for a line that is not understood. `show` is "" for a bare `--show`."""
    try:
        words = shlex.split(line, comments=True)
    except ValueError as reason:
        _parser.error(f"cannot read the options: {str(reason).lower()}")
    for word in words:
        # argparse alone would take `-threads` for `-t hreads`.
        if word.startswith("-") and f"-{word}" in _OPTIONS:
            _parser.error(_unknown(word))
    arguments, unknown = _parser.parse_known_args(words)
    if unknown:
        _parser.error(_unknown(unknown[0]))
    arguments.panel |= bool(arguments.slider or arguments.pace)
    arguments.compare = [] if arguments.sweep and arguments.compare is None else arguments.compare
    if arguments.panel:
        _refuse(arguments, "--panel", compare="--compare", check="--check", show="--show", output="-o")
    if arguments.compare is not None:
        _refuse(arguments, "--compare", live="--live", target="-t", check="--check", show="--show")
    _check_the_view(arguments)
    return arguments


def _check_the_view(arguments: argparse.Namespace) -> None:
    for name in "axes", "cmap", "arrows":
        if getattr(arguments, name) and not (arguments.live or arguments.panel):
            _parser.error(f"--{name} needs a field to plot: add one, as in --live u")
    if arguments.arrows and len(arguments.arrows) not in (2, 3):
        _parser.error("--arrows takes two components, as in --arrows u v, or three")
    names = [axis.name for axis in arguments.axes or ()]
    for name in names:
        if names.count(name) > 1:
            _parser.error(f"--axes names {name} twice: give each axis a name of its own")
    if len(arguments.cmap or ()) > max(len(arguments.live or ()), 1):
        _parser.error("--cmap names more colour maps than there are fields")


def _refuse(arguments: argparse.Namespace, mode: str, **flags: str) -> None:
    """`flags` are those that do not go with the mode, by their names in `arguments`."""
    for name, flag in flags.items():
        if getattr(arguments, name) not in (None, False):
            _parser.error(f"{mode} does not go with {flag}")


def _unknown(word: str) -> str:
    if word in (target.name for target in targets()):
        return f"unexpected {word!r}. Did you mean -t {word}?"
    by_name = {option.lstrip("-"): option for option in _OPTIONS} | _OTHER_NAMES
    nearest = difflib.get_close_matches(word.partition("=")[0].lstrip("-").lower(), by_name, n=1)
    problem = f"unknown option {word}" if word.startswith("-") else f"unexpected {word!r}"
    return f"{problem}. Did you mean {by_name[nearest[0]]}?" if nearest else problem
