"""Split a run's wall time among running, transferring, capturing and compiling."""

import contextlib
import time
from collections.abc import Iterator

from stencil_nb.runtime.session.report import Report, record_of
from stencil_nb.system.garbage import collecting_rarely


class Clock:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._start, self._paused_for = time.perf_counter(), 0.0

    def start(self) -> None:
        self._start = time.perf_counter()

    def seconds(self) -> float:
        """The running time so far, without the pauses."""
        return time.perf_counter() - self._start - self._paused_for

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pauses may nest, and the time then counts once."""
        stopped_at = self.seconds()
        try:
            yield
        finally:
            self._paused_for += self.seconds() - stopped_at

    @contextlib.contextmanager
    def transferring(self) -> Iterator[None]:
        before = self._paused_for
        with self.paused():
            yield
        self._report.transfer_seconds += self._paused_for - before

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For a compile in the background."""
        before = self._paused_for
        with self.paused():
            yield
        record_of(self._report).waited_seconds += self._paused_for - before

    @contextlib.contextmanager
    def analysing(self) -> Iterator[None]:
        """The time counts as capture, apart from what is meanwhile reported as compiling."""
        before = self._paused_for - self._report.compile_seconds
        with self.paused(), collecting_rarely():
            yield
        self._report.capture_seconds += self._paused_for - self._report.compile_seconds - before
