"""How far a run has got, and observers that show it once the run has proved long."""

import sys
import time
from abc import ABC, abstractmethod

from IPython.display import DisplayHandle

from stencil_nb.runtime.session.observer import Progress

QUIET_SECONDS = 1.0


def progress_text(progress: Progress) -> str:
    text = f"step {progress.step:,}"
    if progress.total is not None:
        text += f" of {progress.total:,}"
    if progress.report.effective_bytes:
        text += f" · {progress.report.throughput:.3g} GB/s"
    return text


def progress_html(progress: Progress) -> str:
    # With no value, the browser draws a bar that shows activity only.
    share = f' value="{progress.step / progress.total:.4f}"' if progress.total else ""
    bar = f'<progress{share} style="width: 10em; margin-right: 0.8em; vertical-align: middle"></progress>'
    return f'<div style="font-variant-numeric: tabular-nums">{bar}{progress_text(progress)}</div>'


class ProgressDisplay(ABC):
    """An observer that stays out of sight for a short run, and leaves nothing after a long one."""

    interval = 0.25
    reads_variables = False

    def __init__(self) -> None:
        self._due = time.monotonic() + QUIET_SECONDS
        self._visible = False

    def __call__(self, progress: Progress) -> None:
        # A cell of many short loops calls far more often than `interval`.
        if time.monotonic() >= self._due:
            self._draw(progress)
            self._visible = True
            self._due = time.monotonic() + self.interval / 2

    def close(self) -> None:
        if self._visible:
            self._erase()

    @abstractmethod
    def _draw(self, progress: Progress) -> None: ...

    @abstractmethod
    def _erase(self) -> None: ...


class NotebookProgress(ProgressDisplay):
    """Plain HTML, not a widget: it needs no extra, and a closed widget leaves an error in a saved file."""

    def __init__(self) -> None:
        super().__init__()
        self._handle = DisplayHandle()

    def _draw(self, progress: Progress) -> None:
        show = self._handle.update if self._visible else self._handle.display
        show({"text/html": progress_html(progress), "text/plain": progress_text(progress)}, raw=True)

    def _erase(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


class TerminalProgress(ProgressDisplay):
    _width = 0

    def _draw(self, progress: Progress) -> None:
        self._overwrite(progress_text(progress))

    def _erase(self) -> None:
        self._overwrite("")

    def _overwrite(self, text: str) -> None:
        print(text.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(text)
