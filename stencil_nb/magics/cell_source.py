"""A cell's body as plain Python, with the line numbers that its editor shows."""

import __future__

import itertools
from dataclasses import dataclass

from IPython.core.interactiveshell import InteractiveShell


@dataclass(frozen=True)
class CellSource:
    text: str
    filename: str
    future_flags: int


def register_cell(shell: InteractiveShell, line: str, body: str) -> CellSource:
    """Apply IPython's input transforms, and cache the text for tracebacks and `inspect`."""
    magic_line = " ".join(["# %%stencil", *line.split()])
    # The transforms drop leading blank lines.
    blank_lines = sum(1 for _ in itertools.takewhile(str.isspace, body.splitlines(keepends=True)))
    text = magic_line + "\n" * (1 + blank_lines) + shell.transform_cell(body)
    filename = shell.compile.cache(text, shell.displayhook.prompt_count)
    flags = {getattr(__future__, feature).compiler_flag for feature in __future__.all_feature_names}
    return CellSource(text, filename, shell.compile.flags & sum(flags))
