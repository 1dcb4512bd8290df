"""Run a printed graph as any `@stencil` function is run."""

import functools
import hashlib
import linecache
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stencil_nb.lazy.computing.printing import FUNCTION, Program, print_program
from stencil_nb.lazy.computing.rolling import roll
from stencil_nb.lazy.graph import Kind, Node, history
from stencil_nb.runtime.decorated import compiled_function
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.targets import Options

DEFAULT_TARGET = "numba"

Location = tuple[int, int | None]
"""Which of the function's results holds an array, and in which row if it holds many."""

_this_thread = threading.local()


def program(results: Sequence[Node]) -> tuple[Program, list[Location]]:
    block = roll([node for node in history(results) if node.operation.kind is not Kind.GIVEN], results)
    returned: dict[Node, int] = {}
    places: list[Location] = []
    for result in block.results:
        node, row = block.rows.get(result, (result, None))
        places.append((returned.setdefault(node, len(returned)), row))
    return print_program(block.steps, list(returned)), places


def run(
    results: Sequence[Node],
    target: str = DEFAULT_TARGET,
    threads: int | None = None,
    fast_math: bool = False,
    strict: bool = False,
) -> list[np.ndarray]:
    options = Options(target, threads, fast_math, strict)
    printed, places = program(results)
    filename, lines, function = _defined(printed.source)
    linecache.cache[filename] = len(printed.source), None, lines, filename
    compiled = compiled_function(function, lambda: options)
    try:
        returned = compiled(*printed.arguments)
    finally:
        _this_thread.report = compiled.report
    arrays, taken, wanted = [], set[Location](), set(places)
    for number, row in places:
        array = np.asarray(returned[number]) if row is None else returned[number][row, ...]
        is_shared = (number, row) in taken or (row is not None and (number, None) in wanted)
        arrays.append(array.copy() if is_shared else array)
        taken.add((number, row))
    return arrays


@functools.lru_cache(maxsize=256)
def _defined(source: str) -> tuple[str, list[str], Callable[..., Any]]:
    """The runtime remembers its captures and builds by the function's code."""
    filename = f"<lazy-{hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    namespace: dict[str, Any] = {"np": np}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return filename, source.splitlines(keepends=True), namespace[FUNCTION]


def last_report() -> Report | None:
    return getattr(_this_thread, "report", None)
