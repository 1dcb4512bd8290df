"""Lay a report out, as text and as HTML. Text has no fold, so there the details follow a blank line.

JupyterLab's export sanitises HTML by default. It drops attributes, and shows as escaped markup every element
but a, b, code, div, em, i, pre, span, table, td, tr and lists. So outputs keep to those.
"""

from html import escape

from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.wording.advice import advice_for
from stencil_nb.runtime.session.wording.details import details
from stencil_nb.runtime.session.wording.time_spent import TimeSpent, Use

_COLOURS = {
    Use.COMPILED: "#2e9e5b",
    Use.COMPILING: "#3b7ddd",
    Use.TRANSFERS: "#a85ce0",
    Use.BEFORE_SWITCH: "#8fb4ea",
    Use.LINE: "#e8833a",
    Use.LEFT: "#c9a227",
    Use.REST: "#9e9e9e",
}
"""They read on light and on dark."""


def as_text(report: Report) -> str:
    spent = TimeSpent(report)
    lines = [str(spent)]
    if advice := advice_for(report, spent):
        lines += filter(None, [advice.finding, advice.span.excerpt() if advice.span else "", advice.remedy])
    return "\n".join([*lines, "", report._summary(), *details(report, spent)])


def as_html(report: Report) -> str:
    spent = TimeSpent(report)
    opening = f"<div>{_bar(spent)}{escape(str(spent))}</div>"
    if advice := advice_for(report, spent):
        excerpt = _block(advice.span.excerpt()) if advice.span else " "
        words = f"<b>{escape(advice.finding)}</b>{excerpt}{escape(advice.remedy)}"
        opening += f'<div style="margin: 0.3em 0; white-space: pre-wrap">{words}</div>'
    folded = fold(report._summary(), _block("\n".join(details(report, spent))))
    return f'<div class="stencil-report">{opening}{folded}</div>'


def fold(summary: str, markup: str) -> str:
    """As `details`, but open where it could not be opened: what strips its scripts strips its `var` too."""
    toggle = (
        "const shut = this.ariaExpanded === 'true'; this.ariaExpanded = !shut; "
        "this.style.listStyleType = shut ? 'disclosure-closed' : 'disclosure-open'; "
        "this.nextElementSibling.style.display = shut ? 'none' : ''"
    )
    behaviour = f'onclick="{toggle}" onkeydown="if (event.key === \'Enter\') this.click()"'
    style = "display: var(--stencil-shut, list-item); list-style: inside disclosure-closed; cursor: pointer"
    return (
        f'<div class="stencil-summary" role="button" tabindex="0" aria-expanded="false" {behaviour} '
        f'data-lm-suppress-shortcuts="true" style="{style}; opacity: 0.75">{escape(summary)}</div>'
        f'<div class="stencil-folded" style="display: var(--stencil-shut, none)">{markup}</div>'
    )


def _bar(spent: TimeSpent) -> str:
    """The parts in the order of the sentence beside it."""
    parts = "".join(
        f'<span title="{escape(part.words)}" style="display: inline-block; height: 0.7em; '
        f'width: {8 * part.seconds / spent.total:.2f}em; background-color: {_COLOURS[part.use]}"></span>'
        for part in spent.worth_naming
    )
    return f'<span style="white-space: nowrap; margin-right: 0.6em">{parts}</span>'


def monospaced(markup: str) -> str:
    """In an export, a `pre` element has the font of code only inside this class."""
    return f'<div class="jp-RenderedText" style="padding: 0">{markup}</div>'


def _block(text: str) -> str:
    return text and monospaced(f'<pre style="white-space: pre-wrap; margin: 0.3em 0">{escape(text)}</pre>')
