"""`stencil_nb.run` and `stencil_nb.stencil`."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.decorated import compiled_function
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options

Function = TypeVar("Function", bound=Callable[..., Any])


def run(
    source: str,
    namespace: dict[str, Any],
    target: str = "auto",
    threads: int | None = None,
    fast_math: bool = False,
    strict: bool = False,
    *,
    check: bool = False,
    schedule: str = "",
) -> Report:
    """Run `source` as `exec(source, namespace)` would, with its array work compiled.

    `threads` is the most to use; the default is every core that the process may use. `fast_math` allows
    fused multiply-adds, reciprocals and reassociation. `strict` raises `CompileError` where array work
    would run in NumPy. `check` repeats all compiled code in NumPy, and reports the first difference.
    `schedule` overrides how Numba's kernels are blocked and fused, as in `"depth=8,tile=32"`.
    """
    if not isinstance(source, str):
        raise TypeError(f"source must be a string of Python code, not {type(source).__name__}")
    if not isinstance(namespace, dict):
        raise TypeError(f"namespace must be a dict, such as globals(), not {type(namespace).__name__}")
    session = Session(Options(target, threads, fast_math, strict, check, schedule))
    run_cell(session, source, namespace)
    return session.report


@overload
def stencil(function: Function, /) -> Function: ...
@overload
def stencil(
    *,
    target: str = ...,
    threads: int | None = ...,
    fast_math: bool = ...,
    strict: bool = ...,
    schedule: str = ...,
) -> Callable[[Function], Function]: ...
def stencil(
    function: Any = None,
    /,
    *,
    target: str = "auto",
    threads: int | None = None,
    fast_math: bool = False,
    strict: bool = False,
    schedule: str = "",
) -> Any:
    """Decorate a function so that it runs compiled. The options are those of `run`.

    The function's `report` attribute holds the `Report` of its last call.
    """
    options = Options(target, threads, fast_math, strict, schedule=schedule)
    if function is None:
        return functools.partial(
            stencil, target=target, threads=threads, fast_math=fast_math, strict=strict, schedule=schedule
        )
    if type(function) is not types.FunctionType:
        hint = f': write @stencil(target="{function}")' if isinstance(function, str) else ""
        raise TypeError(f"@stencil decorates a Python function, not {type(function).__name__}{hint}")
    return compiled_function(function, lambda: options)
