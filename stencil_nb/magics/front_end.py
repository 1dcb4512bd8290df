"""What the program that asked for this cell can show."""

import importlib.util
import os
import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from stencil_nb.widgets.progress import NotebookProgress, ProgressDisplay, TerminalProgress

_NEEDS_A_BROWSER = "needs a notebook that is open in a browser."


def _request(shell: InteractiveShell) -> dict[str, Any]:
    """The Jupyter message that is being executed. It is empty outside a kernel."""
    return getattr(shell, "parent_header", None) or {}


def in_live_notebook(shell: InteractiveShell) -> bool:
    # nbconvert and papermill use a kernel too, but tell it that nobody is there to type.
    return bool(_request(shell).get("content", {}).get("allow_stdin"))


def cell_id(shell: InteractiveShell) -> str | None:
    metadata = _request(shell).get("metadata", {})
    return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")


def progress_display(shell: InteractiveShell) -> ProgressDisplay | None:
    if in_live_notebook(shell):
        return NotebookProgress()
    return TerminalProgress() if not _request(shell) and sys.stderr.isatty() else None


def why_no_picture(shell: InteractiveShell) -> str | None:
    """The end of a sentence."""
    needed = "anywidget", "bokeh", "ipywidgets", "matplotlib"
    missing = [name for name in needed if not importlib.util.find_spec(name)]
    if missing:
        return f"needs the notebook extra, or `pip install {' '.join(missing)}`."
    return None if _request(shell) else _NEEDS_A_BROWSER


def why_no_panel(shell: InteractiveShell) -> str | None:
    """The end of a sentence."""
    # Voila runs the cells as nbconvert does, and then hands the kernel to a browser.
    has_a_browser = in_live_notebook(shell) or "VOILA_PREHEAT" in os.environ
    return why_no_picture(shell) or (None if has_a_browser else _NEEDS_A_BROWSER)
