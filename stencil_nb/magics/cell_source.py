"""A cell's body as plain Python, with the line numbers that its editor shows."""

import __future__

import ast
import inspect
import io
import itertools
import re
import tokenize
import warnings
from dataclasses import dataclass

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell


@dataclass(frozen=True)
class CellSource:
    text: str
    filename: str
    future_flags: int

    def ends_in_semicolon(self) -> bool:
        """That hides the value of the last line. IPython 7 does not look for it in a magic's cell."""
        tokens = tokenize.generate_tokens(io.StringIO(self.text).readline)
        code = [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
        return code[-1:] == [";"]


def register_cell(shell: InteractiveShell, line: str, body: str) -> CellSource:
    """Apply IPython's input transforms, and cache the text for tracebacks and `inspect`."""
    magic_line = " ".join(["# %%stencil", *line.split()])
    # The transforms drop leading blank lines.
    blank_lines = sum(1 for _ in itertools.takewhile(str.isspace, body.splitlines(keepends=True)))
    text = magic_line + "\n" * (1 + blank_lines) + shell.transform_cell(body)
    _refuse_top_level_await(text)
    # A name with the prompt's number in it would make each run a new cell, to be analysed and kept again.
    filename = shell.compile.cache(text)
    getattr(shell.compile, "_filename_map", {})[filename] = shell.displayhook.prompt_count
    flags = {getattr(__future__, feature).compiler_flag for feature in __future__.all_feature_names}
    return CellSource(text, filename, shell.compile.flags & sum(flags))


def _refuse_top_level_await(text: str) -> None:
    """IPython calls a magic from inside its event loop, so a magic cannot wait for that loop."""
    if not re.search(r"\b(await|async)\b", text):
        return
    with warnings.catch_warnings(action="ignore"):
        try:
            code = compile(text, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        except SyntaxError:
            return  # The run reports it, on its line.
    if code.co_flags & inspect.CO_COROUTINE:
        raise UsageError(
            "%%stencil cannot run `await`, `async for` or `async with` outside a function, so nothing ran. "
            "Await in a cell without the magic, which can call a function that a %%stencil cell defines."
        )
