"""What the magic's line and the command line have in common."""

import argparse
from collections.abc import Callable
from typing import Any

HELP = {
    "threads": "use at most N threads (default: all cores)",
    "fast-math": "allow fused multiply-adds, reciprocals and reassociation",
    "strict": "raise CompileError where array work would run in NumPy",
    "check": "repeat compiled code in NumPy, and name the first difference",
}


def explained(check: Callable[[str], Any]) -> Callable[[str], Any]:
    """An argument's type. argparse would put words of its own in the place of a ValueError's."""

    def parse(text: str) -> Any:
        try:
            return check(text)
        except ValueError as reason:
            raise argparse.ArgumentTypeError(str(reason)) from None

    return parse
