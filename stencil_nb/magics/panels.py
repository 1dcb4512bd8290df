"""The panels of `--live`, `--panel` and `%stencil_panel`. Imported late: they need the notebook extra."""

import ast
import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from stencil_nb.magics.cell_source import CellSource
from stencil_nb.runtime.reach.reachable import Reach
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.snapshots.private_copy import CannotIsolate, PrivateCopy
from stencil_nb.system.machine import copy_bandwidth, usable_cores
from stencil_nb.widgets.drawing.still import Still
from stencil_nb.widgets.panel.background import BackgroundRun
from stencil_nb.widgets.panel.live import LiveFeed
from stencil_nb.widgets.panel.panel import Panel
from stencil_nb.widgets.sampling.watch import Watch


class Panels:
    def __init__(self, shell: InteractiveShell, set_default: Callable[..., None]) -> None:
        self._shell, self._set_default = shell, set_default
        self._open: dict[str, Panel] = {}
        """By the cell that shows each."""
        self.runs: dict[str, BackgroundRun] = {}

    def close(self, key: str) -> None:
        self.runs.pop(key, None)
        if key in self._open:
            self._open.pop(key).close()

    def _new(self, key: str, options: Options, text: str, fields: Sequence[str] | None) -> Panel:
        if fields is not None:  # Now, because a busy browser would lower it.
            for threads in {1, options.threads or usable_cores()}:
                copy_bandwidth(threads)
        self._open[key] = Panel(options, text, fields, self._set_default)
        return self._open[key]

    def for_the_notebook(
        self, key: str, options: Options, last: tuple[Report, str] | None, default: str
    ) -> None:
        panel = self._new(key, options, "", None)
        panel.target.value, panel.note.value = default, ""
        if last:
            panel.show_code(*last)
        display(panel)

    def follow(self, report: Report, text: str) -> None:
        for panel in self._open.values():
            if panel.viewer is None:
                panel.show_code(report, text)

    @contextlib.contextmanager
    def live(
        self, key: str, options: Options, source: CellSource, fields: Sequence[str]
    ) -> Iterator[Session]:
        panel = self._new(key, options, source.text, fields)
        feed = LiveFeed(panel, ChainMap(self._shell.user_ns, self._shell.user_global_ns))
        session = feed.session = Session(options, observer=feed)
        session.observed_names = set(fields) if all(map(str.isidentifier, fields)) else None
        display(panel)
        failure = None
        try:
            yield session
        except BaseException as error:
            failure = error
            raise
        finally:
            feed.finish(session.report, failure)
            assert panel.viewer is not None
            Still().show(panel.viewer.as_png())

    def background(
        self,
        key: str,
        options: Options,
        source: CellSource,
        fields: Sequence[str] | None,
        ranges: Mapping[str, tuple[float, float]],
        steps_per_frame: int | None,
    ) -> None:
        namespace = self._shell.user_global_ns
        code = compile(source.text, source.filename, "exec", source.future_flags, dont_inherit=True)
        fields = fields or _likely_fields(source.text, Reach(code, namespace))
        shown = [name for text in fields for name in Watch(text).names]
        try:
            state = PrivateCopy(code, namespace, [*ranges, *shown])
        except CannotIsolate as reason:
            raise UsageError(str(reason)) from None
        panel = self._new(key, options, source.text, fields)
        cell = source.text, source.filename, source.future_flags
        run = self.runs[key] = BackgroundRun(panel, cell, state, options, ranges, steps_per_frame)
        display(panel)
        run.still = Still()
        run.player.start()


def _likely_fields(text: str, reach: Reach) -> list[str]:
    """The array that the cell writes first, or else the first that it can reach."""
    subscripts = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Subscript))
    if stores := [node for node in subscripts if isinstance(node.ctx, ast.Store)]:
        return [ast.unparse(min(stores, key=lambda node: node.lineno).value)]
    found = reach.found.values()
    return [path for path, value in found if isinstance(value, np.ndarray) and value.size > 1][:1]
