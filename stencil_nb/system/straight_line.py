"""Write a Python function at run time, for a short path that is taken very often.

A loop over a table of steps spends most of its time on the loop. The same steps as lines of a function, with
the table's entries as its globals, take a fraction of that.
"""

import functools
import types
from collections.abc import Callable
from typing import Any


class FunctionWriter:
    def __init__(self, name: str, parameters: str) -> None:
        self._lines = [f"def {name}({parameters}):"]
        self._globals: dict[str, Any] = {}

    def constant(self, value: object) -> str:
        """The name under which the function sees an object."""
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def add(self, *lines: str) -> None:
        self._lines += [f"    {line}" for line in lines]

    def function(self) -> Callable[..., Any]:
        # Python tunes a code object to the globals that it has met, so each function gets a copy.
        return types.FunctionType(_compiled("\n".join(self._lines)).replace(), self._globals)


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> types.CodeType:
    # By this name, tracebacks and the search for the user's threads know the code as ours.
    module = compile(source, f"{__file__} (generated)", "exec", dont_inherit=True)
    return next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))
