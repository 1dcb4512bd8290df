"""The panels of `--live`, `--panel` and `%stencil_panel`. Imported late: they need the notebook extra."""

import ast
import contextlib
import dataclasses
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from stencil_nb.magics.cell_source import CellSource
from stencil_nb.runtime.background.slider_values import Range
from stencil_nb.runtime.reach.reachable import Reach
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.snapshots.private_copy import CannotIsolate, PrivateCopy
from stencil_nb.system.machine import copy_bandwidth, default_threads
from stencil_nb.widgets.drawing.colours import Painter
from stencil_nb.widgets.drawing.saved_output import SavedOutput, last_picture
from stencil_nb.widgets.panel.background import BackgroundRun
from stencil_nb.widgets.panel.live import LiveFeed
from stencil_nb.widgets.panel.panel import Panel
from stencil_nb.widgets.panel.viewer import Viewer
from stencil_nb.widgets.sampling.recording import Recording
from stencil_nb.widgets.view import View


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

    def _new(self, key: str, options: Options, text: str, viewer: Viewer | None) -> Panel:
        if viewer is not None:  # Now, because a busy browser would lower it.
            for threads in {1, options.threads or default_threads()}:
                copy_bandwidth(threads)
        self._open[key] = Panel(options, text, viewer, self._set_default)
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
        self, key: str, options: Options, source: CellSource, view: View, is_watched: bool
    ) -> Iterator[Session]:
        """Unless it `is_watched`, the run leaves only its last picture."""
        recording, painter = Recording(view), Painter(view.colour_maps)
        viewer = Viewer(recording, painter) if is_watched else None
        panel = self._new(key, options, source.text, viewer) if viewer else None
        feed = LiveFeed(recording, panel, ChainMap(self._shell.user_ns, self._shell.user_global_ns))
        session = feed.session = Session(options, observer=feed)
        session.observed_names = recording.names_read
        saved = SavedOutput(panel, has_a_report=False) if panel else None
        failure = None
        try:
            yield session
        except BaseException as error:
            failure = error
            raise
        finally:
            feed.finish(session.report, failure)
            if saved and viewer:
                viewer.on_restyled = lambda: saved.show_picture(
                    last_picture(recording, painter, recording.all_warnings)
                )
                viewer.on_restyled()
            else:
                for fault in recording.all_warnings:
                    print(fault, file=sys.stderr)
                if picture := last_picture(recording, painter):
                    display(picture, raw=True)

    def background(
        self,
        key: str,
        options: Options,
        source: CellSource,
        view: View,
        ranges: Mapping[str, Range],
        steps_per_frame: int | None,
    ) -> None:
        namespace = self._shell.user_global_ns
        code = compile(source.text, source.filename, "exec", source.future_flags, dont_inherit=True)
        fields = view.fields or _likely_fields(source.text, Reach(code, namespace))
        recording, painter = Recording(dataclasses.replace(view, fields=fields)), Painter(view.colour_maps)
        try:
            state = PrivateCopy(code, namespace, [*ranges, *recording.names])
        except CannotIsolate as reason:
            raise UsageError(str(reason)) from None
        panel = self._new(key, options, source.text, Viewer(recording, painter))
        cell = source.text, source.filename, source.future_flags
        self.runs[key] = BackgroundRun(panel, painter, cell, state, options, ranges, steps_per_frame)
        self.runs[key].start()


def _likely_fields(text: str, reach: Reach) -> list[str]:
    """The array that the cell writes first, or else the first that it can reach."""
    subscripts = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Subscript))
    if stores := [node for node in subscripts if isinstance(node.ctx, ast.Store)]:
        return [ast.unparse(min(stores, key=lambda node: node.lineno).value)]
    found = reach.found.values()
    return [path for path, value in found if isinstance(value, np.ndarray) and value.size > 1][:1]
