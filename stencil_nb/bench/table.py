"""Time the workloads on some targets, interleaved, with every answer checked against Numba's."""

import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from stencil_nb.bench.cell_files import Namespace, workload
from stencil_nb.runtime.api import run
from stencil_nb.runtime.session.report import Report, peak_bandwidth, record_of

_COLUMNS = ("Workload", "Target", "Run, s", "Transfers, s", "Compile, s", "T_eff, GB/s", "Of a copy's")


class WrongAnswer(Exception):
    pass


def rows(
    names: Sequence[str], targets: Sequence[str], size: tuple[int, ...] | None, rounds: int, schedule: str
) -> Iterator[str]:
    """The lines of a Markdown table, each as soon as it is measured."""
    yield _row(_COLUMNS)
    yield _row(["---"] * len(_COLUMNS))
    for name in names:
        cell, namespace = workload(name, size)
        expected = namespace()
        run(cell, expected, "numba", strict=True)
        reports: dict[str, list[Report]] = {target: [] for target in targets}
        # The first round compiles.
        for number in range(rounds + 1):
            for target in list(reports)[:: -1 if number % 2 else 1]:
                variables = namespace()
                report = run(cell, variables, target, strict=target != "numpy", schedule=schedule)
                reports[target].append(report)
                if number in (0, rounds):
                    _compare(expected, variables, f"{name} on {target}")
        for first, *timed in reports.values():
            yield _row([f"`{name}`", *_figures(first, timed)])


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _compare(expected: Namespace, got: Namespace, what: str) -> None:
    for name, want in expected.items():
        if isinstance(want, np.ndarray):
            allowed = 1e4 * np.finfo(want.dtype).eps * max(np.abs(want).max(), 1)
            if not np.abs(got[name] - want).max() <= allowed:
                raise WrongAnswer(f"{what} gets {name} wrong")


def _figures(first: Report, timed: Sequence[Report]) -> list[str]:
    seconds = [report.run_seconds for report in timed]
    rate = first.effective_bytes / statistics.median(seconds) / 1e9
    peak, device = peak_bandwidth(first), record_of(first).device
    return [
        f"{first.target} ({device.name})" if device else first.target,
        f"{statistics.median(seconds):.3g} ({min(seconds):.3g} to {max(seconds):.3g})",
        f"{statistics.median(report.transfer_seconds for report in timed):.2g}",
        f"{first.compile_seconds:.2g}",
        *((f"{rate:.3g}", f"{rate / peak:.0%}") if peak else ("", "")),
    ]
