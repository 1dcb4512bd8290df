"""The one change that would gain most.

A change to the code gains in every run, so it goes before compiling, which is paid for once.
"""

from collections.abc import Iterator
from typing import NamedTuple

from stencil_nb.compile.errors import Reason, Span
from stencil_nb.runtime.session.report import Fallback, Report, record_of
from stencil_nb.runtime.session.wording.time_spent import TimeSpent, Use

_WORTH_A_CHANGE, _WORTH_A_WORD = 0.1, 0.25
"""Shares of the running time, and of the whole wait."""
_NOTICEABLE = 0.1
"""In seconds."""
_IN_A_LOOP = (
    "Move it out of the loop, do it only every so many steps, or write it with slices and arithmetic."
)
_ANYWHERE = "Write it with slices and arithmetic, if you can."


class Advice(NamedTuple):
    finding: str
    remedy: str
    span: Span | None = None


def advice_for(report: Report, spent: TimeSpent) -> Advice | None:
    if report.difference:
        return Advice(f"--check: {report.difference}", "The variables hold NumPy's values.")
    gain, best = max(_changes(report, spent), key=lambda change: change[0], default=(0.0, None))
    if best and gain >= _WORTH_A_CHANGE * report.run_seconds:
        return best
    if spent.on(Use.LEFT) > spent.on(Use.COMPILED):
        left = max(report.left_to_numpy, key=lambda entry: entry.seconds)
        return Advice(f"Line {left.line} was left to NumPy: {left.reason}.", "", left._span)
    once = spent.on(Use.COMPILING, Use.BEFORE_SWITCH)
    if report.kernels and report.compile_seconds and once > max(_WORTH_A_WORD * spent.total, _NOTICEABLE):
        return Advice("Compiling is paid for once.", "The next run starts with this code.")
    if record_of(report).is_still_compiling and not report.kernels:
        return Advice(
            "The run ended before its code was ready.", "Run it again: compiling goes on meanwhile."
        )
    return None


def _changes(report: Report, spent: TimeSpent) -> Iterator[tuple[float, Advice]]:
    """Each with the seconds that it might save."""
    whole_loops = record_of(report).declined_loops
    loops = [*report.split_loops, *whole_loops]
    # A line that splits a loop also costs each step its returns to Python.
    around = spent.on(Use.REST, Use.TRANSFERS) * bool(loops) + spent.on(Use.LEFT)
    for entry in report.fallbacks:
        finding = (
            f"Line {entry.line} ran in NumPy ({spent.share(entry.seconds)} of the time): {entry.reason}."
        )
        remedy = _remedy(entry.reason, _IN_A_LOOP if loops or report.left_to_numpy else _ANYWHERE)
        yield entry.seconds + around, Advice(finding, remedy, entry._span)
    for loop in loops:
        if loop._cause:
            outcome = "from compiling" if loop in whole_loops else "from compiling as a whole"
            yield min(loop.seconds, around), _obstacle(loop, outcome)
    for kernel in report.kernels:
        for line in kernel.serial:
            finding = f"The loop on line {line} ran on one thread of the GPU."
            yield spent.on(Use.COMPILED), Advice(finding, "Slices, or red-black order, would use them all.")
        if kernel.undistributed:
            finding = f"Some of the code ran here, and not on the ranks, because {kernel.undistributed}."
            yield spent.on(Use.COMPILED), Advice(finding, "Slices along the first axis are split among them.")
    if report.kernels and report.transfer_seconds > _NOTICEABLE:
        finding = f"Moving the arrays took {spent.share(report.transfer_seconds)} of the time."
        yield (
            report.transfer_seconds,
            Advice(finding, "Run more steps in one cell, with no NumPy among them."),
        )


def _obstacle(loop: Fallback, outcome: str) -> Advice:
    assert loop._cause
    reason, span = loop._cause
    if span == loop._span:
        return Advice(
            f"The loop on line {loop.line} was kept {outcome}: {reason}.", _remedy(reason, ""), span
        )
    finding = f"Line {span.line} keeps the loop on line {loop.line} {outcome}: {reason}."
    return Advice(finding, _remedy(reason, _IN_A_LOOP), span)


def _remedy(reason: str, otherwise: str) -> str:
    return reason.remedy if isinstance(reason, Reason) else otherwise
