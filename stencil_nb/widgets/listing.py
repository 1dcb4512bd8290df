"""Generated code, highlighted in the colours of the notebook's own editor."""

from collections.abc import Sequence
from dataclasses import dataclass

from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.style import Style
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from stencil_nb.runtime.session.listings import title
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.wording.layout import fold, monospaced


def _editor_colour(role: str, fallback: str) -> str:
    """JupyterLab's colour for a role. The fallback, for other front ends, reads on light and dark."""
    return f"var(--jp-mirror-editor-{role}-color,{fallback})"


class _EditorStyle(Style):
    styles = {  # noqa: RUF012
        Comment: f"italic {_editor_colour('comment', '#5f8787')}",
        Keyword: f"bold {_editor_colour('keyword', '#2e8b3d')}",
        Name.Builtin: _editor_colour("builtin", "#2e8b3d"),
        Name.Decorator: _editor_colour("meta", "#a85ce0"),
        Name.Function: _editor_colour("def", "#3b7ddd"),
        Number: _editor_colour("number", "#2e8b3d"),
        Operator: _editor_colour("operator", "#a85ce0"),
        String: _editor_colour("string", "#d1504f"),
    }


_LEXERS = {"stablehlo": "llvm", "hlo": "llvm", "cupy": "cuda", "ptx": "ptx", "asm": "gas"}


@dataclass(frozen=True, repr=False)
class Listing:
    """Code to display: HTML in a notebook, plain text in a terminal."""

    code: str
    name: str = "numba"

    @staticmethod
    def of(report: Report, name: str) -> "Listing":
        try:
            return Listing(report.source(name), name)
        except ValueError as reason:
            return Listing(f"# No code: {reason}")

    def __repr__(self) -> str:
        return self.code.rstrip("\n")

    def _repr_html_(self) -> str:
        stage = self.name.rpartition("+")[2].partition(":")[0]
        lexer = get_lexer_by_name(_LEXERS.get(stage, "python"), stripnl=False)
        spans = highlight(self.code, lexer, HtmlFormatter(style=_EditorStyle, noclasses=True, nowrap=True))
        return f'<pre style="white-space: pre; overflow-x: auto; line-height: 1.35; margin: 0">{spans}</pre>'


@dataclass(frozen=True, repr=False)
class Stages:
    """A target's code, and under it, folded, what the target's own compiler makes of that."""

    listings: Sequence[Listing]

    def __repr__(self) -> str:
        first, *lower = self.listings
        return "\n\n".join([repr(first), *(f"==== {title(each.name)} ====\n{each!r}" for each in lower)])

    def _repr_html_(self) -> str:
        first, *lower = self.listings
        folded = (fold(title(each.name), monospaced(each._repr_html_())) for each in lower)
        return "".join([monospaced(first._repr_html_()), *folded])
