"""The magic's first line."""

import argparse
import difflib
import keyword
import shlex
from typing import NoReturn

from IPython.core.error import UsageError

from stencil_nb.runtime.listings import known_listing
from stencil_nb.runtime.targets import targets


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


def _listing_target(text: str) -> str:
    try:
        return text and known_listing(text)
    except ValueError as reason:
        raise argparse.ArgumentTypeError(str(reason)) from None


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
        help="auto, numpy, numba, jax[:PLATFORM] or cupy[:N] (default: StencilMagics.target)",
    ),
    _parser.add_argument(
        "--threads", type=int, metavar="N", help="use at most N threads (default: all cores)"
    ),
    _parser.add_argument(
        "--fast-math", action="store_true", help="allow fused multiply-adds, reciprocals and reassociation"
    ),
    _parser.add_argument(
        "--strict", action="store_true", help="raise CompileError where array work would run in NumPy"
    ),
    _parser.add_argument(
        "--check", action="store_true", help="repeat compiled code in NumPy, and name the first difference"
    ),
    _parser.add_argument(
        "--show",
        nargs="?",
        const="",
        type=_listing_target,
        metavar="TARGET",
        help="display the generated code: for this target, another, or a stage such as ir or hlo",
    ),
    _parser.add_argument(
        "--live",
        nargs="+",
        action="extend",
        type=_variable_name,
        metavar="FIELD",
        help="plot these arrays and the throughput while the cell runs",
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
    return arguments


def _unknown(word: str) -> str:
    if word in (target.name for target in targets()):
        return f"unexpected {word!r}. Did you mean -t {word}?"
    by_name = {option.lstrip("-"): option for option in _OPTIONS} | {"quiet": "-q", "output": "-o"}
    nearest = difflib.get_close_matches(word.partition("=")[0].lstrip("-").lower(), by_name, n=1)
    problem = f"unknown option {word}" if word.startswith("-") else f"unexpected {word!r}"
    return f"{problem}. Did you mean {by_name[nearest[0]]}?" if nearest else problem
