"""The user's lines beside the generated code. Its other half is code_view.js."""

from pathlib import Path
from typing import Any

import anywidget
import traitlets

from stencil_nb.compile.backends.printer import quotations
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.targets import target_named
from stencil_nb.widgets.listing import Listing


def _key(number: int, text: str) -> tuple[int, str]:
    """A line's number and text tell it from the line of that number in a helper's file."""
    return number, " ".join(text.split()).rstrip("\\ ")


def _notes(report: Report) -> list[tuple[str, str]]:
    """What fused, what did not and why, and what ran in NumPy: each with its kind."""
    notes = []
    for kernel in report.kernels:
        lines = ", ".join(map(str, sorted(set(kernel.lines))))
        are_several = len(set(kernel.lines)) > 1
        what = f"Lines {lines} are fused in" if are_several else f"Line {lines} is in"
        if target_named(report.target).is_xla:
            what = f"Lines {lines} are in" if are_several else what
            notes.append(("kernel", f"{what} one function. The optimised HLO shows what XLA fused."))
        elif lines:
            apart = f", apart from the kernel before because {kernel.reason}" if kernel.reason else ""
            notes.append(("kernel", f"{what} {kernel.name}{apart}."))
            notes += [("kernel", f"Its schedule is {kernel.schedule}")] * bool(kernel.schedule)
        notes += [("kernel", f"On the ranks: {kernel.distribution}.")] * bool(kernel.distribution)
        if reason := kernel.undistributed:
            notes.append(("numpy", f"{kernel.name} ran here, and not on the ranks, because {reason}."))
    notes += [("kernel", f"Line {each.line} ran in BLAS: {each.reason}.") for each in report.blas_calls]
    return notes + [("numpy", f"Line {each.line} ran in NumPy: {each.reason}.") for each in report.fallbacks]


class CodeView(anywidget.AnyWidget):
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = Path(__file__).with_name("panel.css").read_text(encoding="utf-8")

    html = traitlets.Unicode().tag(sync=True)
    lines: "traitlets.List[dict[str, Any]]" = traitlets.List().tag(sync=True)
    """For each of the user's lines: its number, its text, and the generated lines that it became."""
    notes: "traitlets.List[tuple[str, str]]" = traitlets.List().tag(sync=True)

    def show(self, listing: Listing, cell: str, report: Report) -> None:
        became: dict[tuple[int, str], list[int]] = {}
        for position, quotes in enumerate(quotations(listing.code)):
            for quoted, _, text in (quote.removeprefix("line ").partition(": ") for quote in quotes):
                became.setdefault(_key(int(quoted), text), []).append(position)
        in_numpy = {each.line for each in report.fallbacks}
        lines = [
            {
                "number": number,
                "text": text,
                "became": became.pop(_key(number, text), []),
                "numpy": number in in_numpy,
            }
            for number, text in enumerate(cell.rstrip().split("\n"), 1)
        ]
        for (number, text), positions in sorted(became.items(), key=lambda item: item[0][0]):
            lines.append({"number": str(number), "text": text, "became": positions, "helper": True})
        with self.hold_sync():
            self.html, self.lines, self.notes = listing._repr_html_(), lines, _notes(report)
