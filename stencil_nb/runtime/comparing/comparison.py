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

from stencil_nb.runtime.comparing import charts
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
        return "\n".join([*(line.rstrip() for line in lines), self._note()])

    def _repr_html_(self) -> str:
        head, *rows = self._table()
        lines = ["".join(f"<th>{html.escape(cell)}</th>" for cell in head)]
        for *cells, last in rows:
            columns = len(head) - len(cells)
            span = f' colspan="{columns}" style="text-align: left"' if columns > 1 else ""
            leading = "".join(f"<td>{html.escape(cell)}</td>" for cell in cells)
            lines.append(f"{leading}<td{span}>{html.escape(last)}</td>")
        table = f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
        ran = [row for row in self.rows if not row.error]
        if self.swept:
            points = [(row.target, row.size, row.throughput) for row in ran if row.throughput]
            chart = charts.lines(self.swept, points)
        else:
            chart = charts.bars([(row.target, row.speedup) for row in ran if row.speedup])
        data = base64.b64encode(self.to_csv().encode()).decode()
        link = f'<a download="comparison.csv" href="data:text/csv;base64,{data}">Download CSV</a>'
        return f"<div>{chart}{table}<p>{html.escape(self._note())} {link}</p></div>"
