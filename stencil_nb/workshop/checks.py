"""Judge the answer to an exercise, and give a hint that fits the mistake.

    @check("Exercise 1", "Words of praise.")
    def _(double):
        expect_close(double(3), 6, "Multiply by 2.", mistakes={"That is the square.": 9})

A check is a function, so that its variables neither overwrite the student's nor reach the student's code.
"""

import contextlib
import dis
import html
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import numpy as np
from IPython.display import display
from numpy.typing import ArrayLike

from stencil_nb.runtime.session.report import Report


class _NotYet(Exception):
    """The message is a hint."""


def check(name: str, praise: str = "") -> Callable[[Callable[..., None]], None]:
    """Run the decorated function at once, and display whether every `expect` in it holds.

    Its parameters name the answers, which are taken from the notebook. An error is a verdict too.
    """

    def judge(body: Callable[..., None]) -> None:
        notebook, names = body.__globals__, list(inspect.signature(body).parameters)
        if missing := [each for each in names if each not in notebook]:
            _display(name, False, f"There is no `{missing[0]}`. Run the exercise's cell, and keep its names.")
            return
        answers = {each: notebook[each] for each in names}
        try:
            with np.errstate(all="ignore"):
                body(**answers)
        except _NotYet as hint:
            _display(name, False, f"{hint}{_outside_variables(answers, notebook)}")
        except Exception as error:
            _display(name, False, f"{_account(error, body)}{_outside_variables(answers, notebook)}")
        else:
            _display(name, True, praise)

    return judge


def expect(condition: Any, hint: str) -> None:
    """Inside a check: end it with this hint unless the condition holds."""
    if not condition:
        raise _NotYet(hint)


def expect_close(
    got: Any,
    wanted: ArrayLike,
    hint: str,
    tolerance: float = 1e-10,
    mistakes: Mapping[str, ArrayLike] | None = None,
) -> None:
    """As `expect`, for a number or an array. The tolerance is a share of the largest wanted value.

    `mistakes` holds better hints, each with the value that its mistake gives.
    """
    expect(got is not None and got is not ..., "There is no answer yet. Is a `return` missing?")
    got, wanted = np.asarray(got), np.asarray(wanted)
    expect(got.dtype.kind in "biufc", f"The answer should be made of numbers. {hint}")
    if _is_close(got, wanted, tolerance):
        return
    for better_hint, value in (mistakes or {}).items():
        expect(not _is_close(got, np.asarray(value), tolerance), better_hint)
    expect(got.shape == wanted.shape, f"The shape is {got.shape}, and should be {wanted.shape}. {hint}")
    expect(np.isfinite(got).all(), f"The answer holds NaN or infinity. {hint}")
    if not got.ndim:
        digits = 6 if f"{got.item():.6g}" != f"{wanted.item():.6g}" else 15
        raise _NotYet(f"You have {got.item():.{digits}g}. {hint}")
    places = np.argwhere(_differs(got, wanted, tolerance))
    count = f"{len(places):,} of {got.size:,} values {'is' if len(places) == 1 else 'are'} wrong"
    raise _NotYet(f"{count}, the first at {places[0].tolist()}. {hint}")


def expect_compiled(report: Report, hint: str) -> None:
    """Inside a check: end it unless the whole of a cell's loop has a compiled form."""
    for fallback in report.fallbacks:
        raise _NotYet(f"The report says that line {fallback.line} ran in NumPy. {hint}")
    for loop in report.split_loops:
        raise _NotYet(f"The report says that Python ran the loop on line {loop.line}. {hint}")
    expect(report.kernels, "Nothing was compiled. Keep the cell's first line as it was.")


@contextlib.contextmanager
def explain(kinds: type[Exception] | tuple[type[Exception], ...], hint: str) -> Iterator[None]:
    """Inside a check: if the block raises such an error, end the check with its first line and this hint."""
    try:
        yield
    except kinds as error:
        raise _NotYet(f"{_in_brief(error)} {hint}") from None


def lines_run(function: Callable[..., Any], *arguments: Any) -> int:
    """How many of the notebook's lines a call runs. If that grows with the array, some loop goes over it."""
    count = 0

    def note(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal count
        if frame.f_globals.get("__name__") != function.__module__:
            return None
        count += event == "line"
        return note

    previous = sys.gettrace()
    sys.settrace(note)
    try:
        function(*arguments)
    finally:
        sys.settrace(previous)
    return count


def _differs(got: np.ndarray, wanted: np.ndarray, tolerance: float) -> np.ndarray:
    return ~(np.abs(got - 1.0 * wanted) <= tolerance * np.abs(wanted).max())


def _is_close(got: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    return got.shape == wanted.shape and not _differs(got, wanted, tolerance).any()


def _in_brief(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(". ")
    return f"Python says {type(error).__name__}: {first_line}."


def _account(error: Exception, body: Callable[..., None]) -> str:
    """The error, with the last line of the student's that it passed through."""
    lines = [
        linecache.getline(frame.f_code.co_filename, line).strip()
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals is body.__globals__ and frame.f_code.co_filename != body.__code__.co_filename
    ]
    where = f" That was in `{lines[-1]}`." if lines and lines[-1] else ""
    cure = " Is it misspelt, or have you skipped a cell?" if isinstance(error, NameError) else ""
    return f"Trying your answer failed. {_in_brief(error)}{where}{cure}"


def _outside_variables(answers: Mapping[str, Any], notebook: Mapping[str, Any]) -> str:
    """A sentence on the first answer that reads a variable of the notebook's. CONSTANTS are not counted."""
    for function_name, answer in answers.items():
        for name in _globals_read(answer.__code__) if inspect.isfunction(answer) else ():
            is_constant = name.isupper() and len(name) > 3
            if isinstance(notebook.get(name), int | float | np.number | np.ndarray) and not is_constant:
                return (
                    f" Note that `{function_name}` reads `{name}`, which is none of its arguments: "
                    "it has whatever value a cell last gave it."
                )
    return ""


def _globals_read(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_read(instruction.argval)


def _display(name: str, passed: bool, text: str) -> None:
    headline, colour = (f"✓ {name} is right.", "#2e9e5b") if passed else (f"✗ {name}: not yet.", "#e08a1e")
    parts = html.escape(text).split("`")
    marked = "".join(f"<code>{part}</code>" if k % 2 else part for k, part in enumerate(parts))
    style = f"border-left: 4px solid {colour}; background: {colour}22; padding: 0.5em 0.8em"
    bundle = {
        "text/plain": f"{headline} {text}".strip(),
        "text/html": f'<div style="{style}"><b>{html.escape(headline)}</b> {marked}</div>',
    }
    display(bundle, raw=True, metadata={"workshop": {"passed": passed}})
