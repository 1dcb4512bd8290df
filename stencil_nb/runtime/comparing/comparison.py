"""The figures of a comparison, as text, HTML and CSV."""

import base64
import csv
import html
import io
import math
import os
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from stencil_nb.runtime.session.report import Report, duration, peak_bandwidth
from stencil_nb.runtime.session.targets import target_named


@dataclass(frozen=True)
class Row:
    """One target's figures. What does not apply is None."""

    target: str
    size: Any = None
    """The value of the swept variable."""
    compile_seconds: float | None = None
    transfer_seconds: float | None = None
    run_seconds: float | None = None
    speedup: float | None = None
    throughput: float | None = None
    share_of_peak: float | None = None
    break_even_steps: int | None = None
    difference: float | None = None
    difference_in: str = ""
    error: str = ""

    @staticmethod
    def of(target: str, size: Any, cold: Report, warm: Report, plain: Report, gap: float, path: str) -> "Row":
        compiling, saved = cold.compile_seconds + cold.capture_seconds, plain.run_seconds - warm.run_seconds
        has_rate = bool(warm.effective_bytes) and not target_named(warm.target).is_emulated
        peak = peak_bandwidth(warm) if has_rate else None
        repays = saved > 0 and plain.steps > 0
        return Row(
            target,
            size,
            None if cold is plain else compiling,
            warm.transfer_seconds or None,
            warm.run_seconds,
            plain.run_seconds / (warm.run_seconds + warm.transfer_seconds),
            warm.throughput if has_rate else None,
            warm.throughput / peak if peak else None,
            math.ceil((compiling + warm.transfer_seconds) / saved * plain.steps) if repays else None,
            gap,
            path,
        )

    def _cells(self) -> list[str]:
        def shown(value: Any, form: str) -> str:
            return "" if value is None else form.format(value)

        times = (self.compile_seconds, self.transfer_seconds, self.run_seconds)
        return [
            *("" if seconds is None else duration(seconds) for seconds in times),
            shown(self.speedup, "{:.3g}\N{MULTIPLICATION SIGN}"),
            shown(self.throughput, "{:.3g}"),
            shown(self.share_of_peak, "{:.0%}"),
            "" if self.target == "numpy" else shown(self.break_even_steps, "{:,}") or "never",
            f"{self.difference:.2g} in {self.difference_in}" if self.difference else "0",
        ]


_TIMES = ("Compile", "Transfer", "Run")
_HEADS = (*_TIMES, "Speed-up", "T_eff, GB/s", "Of peak", "Break-even steps", "Largest difference")


@dataclass(frozen=True, repr=False)
class Comparison:
    rows: list[Row]
    runs: int
    """How many times the cell was run."""
    swept: str = ""
    """The variable whose values are the rows' sizes."""
    left: str = ""
    """What the runs have left in the variables, in words."""

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """The rows as CSV, which is also written to `path` if there is one."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(field.name for field in fields(Row))
        for row in self.rows:
            # A spreadsheet would take some text for a formula.
            writer.writerow(
                f"'{c}" if isinstance(c, str) and c.startswith(tuple("=+-@")) else c for c in astuple(row)
            )
        if path is not None:
            Path(path).write_text(text.getvalue(), encoding="utf-8", newline="")
        return text.getvalue()

    def _table(self) -> list[list[str]]:
        sizes = [self.swept] * bool(self.swept)
        rows = (
            [*[str(row.size)] * bool(sizes), row.target, *([row.error] if row.error else row._cells())]
            for row in self.rows
        )
        return [[*sizes, "Target", *_HEADS], *rows]

    def _note(self) -> str:
        return (
            f"The cell ran {self.runs} times: each target once to compile and once to be timed. Only the "
            "first run's output is shown. Speed-up counts transfers, and peak is a large copy's bandwidth."
        )

    def __repr__(self) -> str:
        head, *_ = table = self._table()
        # An error spans the columns, and does not widen them.
        figures = [row if len(row) == len(head) else row[:-1] for row in table]
        widths = [max(len(row[k]) for row in figures if k < len(row)) for k in range(len(head))]
        lines = ("  ".join(map(str.ljust, row, widths)) for row in table)
        return "\n".join([*(line.rstrip() for line in lines), self.left, self._note()])

    def _repr_html_(self) -> str:
        """With only the elements that an export keeps: see `wording/layout.py`."""
        head, *rows = self._table()
        charted = head.index("T_eff, GB/s" if self.swept else "Speed-up")
        figures = [(row.throughput if self.swept else row.speedup) or 0 for row in self.rows]

        def cell(column: int, markup: str) -> str:
            side = "left" if column == charted else "right"
            return f'<td style="text-align: {side}; white-space: nowrap">{markup}</td>'

        lines = ["".join(cell(column, f"<b>{html.escape(text)}</b>") for column, text in enumerate(head))]
        for texts, figure in zip(rows, figures, strict=True):
            cells = [cell(column, html.escape(text)) for column, text in enumerate(texts)]
            if spare := len(head) - len(texts):
                error = html.escape(texts[-1])
                cells[-1] = f'<td colspan="{spare + 1}" style="text-align: left">{error}</td>'
            elif figure:
                cells[charted] = cell(charted, _bar(figure / max(figures)) + texts[charted])
            lines.append("".join(cells))
        table = f'<table style="font-size: 1em">{"".join(f"<tr>{line}</tr>" for line in lines)}</table>'
        data = base64.b64encode(self.to_csv().encode()).decode()
        link = f'<a download="comparison.csv" href="data:text/csv;base64,{data}">Download CSV</a>'
        notes = f"<div><b>{html.escape(self.left)}</b></div><div>{html.escape(self._note())} {link}</div>"
        return f"<div>{table}{notes}</div>"


def _bar(share: float) -> str:
    size = f"width: {max(9 * share, 0.1):.2f}em; height: 0.85em; margin-right: 0.5em"
    return f'<span style="display: inline-block; {size}; background-color: #2f8be6"></span>'
