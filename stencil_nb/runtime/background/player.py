"""Run a cell on a thread of its own, on a private copy of its variables, and adjust it between two steps."""

import collections
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.session.observer import Progress
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.snapshots.private_copy import PrivateCopy

FRAME_SECONDS = 0.08
_PATIENCE_SECONDS = 5.0


class _Stopped(BaseException):
    pass


class PlayerListener(Protocol):
    """The methods are called on the player's thread."""

    interval: float

    def on_start(self) -> None:
        """The cell is about to run from its first line."""

    def on_progress(self, progress: Progress) -> None: ...

    def on_error(self, error: Exception) -> None:
        """Something that was asked for has failed."""

    def on_stop(self, report: Report, has_ended: bool, error: BaseException | None) -> None:
        """The run has paused or ended, and the private copy is up to date."""


class Player:
    """It starts paused, at the first step of the first loop. Any thread may call it."""

    reads_variables = True

    def __init__(
        self,
        source: str,
        filename: str,
        flags: int,
        state: PrivateCopy,
        options: Options,
        listener: PlayerListener,
    ) -> None:
        self.state, self.options, self._listener = state, options, listener
        self._source, self.filename, self._flags = source, filename, flags
        self.is_playing = False
        self.is_at_rest = False
        """The listener will hear nothing more until the player is told to do something."""
        self.steps_per_frame: int | None = None
        """Without it, frames come by the clock and the run goes at full speed."""
        self._queued: collections.deque[Callable[[Progress | None], None]] = collections.deque()
        self._changed = threading.Condition()
        self._steps_asked, self._is_closed, self._is_reset = 0, False, False
        self._session: Session | None = None
        self._last_frame = 0.0
        self._thread = threading.Thread(target=self._serve, name="stencil_nb panel", daemon=True)

    @property
    def interval(self) -> float:
        return self._listener.interval

    @property
    def _must_stop(self) -> bool:
        return self._is_closed or self._is_reset

    def start(self, patience: float = 0.0) -> None:
        """Wait at most so many seconds for the first pause."""
        self._thread.start()
        with self._changed:
            self._changed.wait_for(lambda: self.is_at_rest, patience)

    def _tell(self, **changes: Any) -> None:
        with self._changed:
            vars(self).update(changes, is_at_rest=False)
            self._changed.notify_all()
        if self._session:
            self._session.make_observer_due()

    def play(self) -> None:
        self._tell(is_playing=True)

    def pause(self) -> None:
        self._tell(is_playing=False)

    def step(self) -> None:
        self._tell(is_playing=False, _steps_asked=self._steps_asked + 1)

    def reset(self) -> None:
        self._tell(is_playing=False, _is_reset=True, _steps_asked=0)
        self._cancel()

    def between_steps(self, action: Callable[[Progress | None], None]) -> None:
        """Queue an action for the player's thread, with the arrays on the host. It gets None at the end."""
        self._queued.append(action)
        self._tell()

    def close(self) -> None:
        self._tell(_is_closed=True)
        self._cancel()
        if self._thread.is_alive():
            self._thread.join(_PATIENCE_SECONDS)

    def _cancel(self) -> None:
        if self._session:
            self._session.interrupts.cancel(_Stopped)

    def _serve(self) -> None:
        while not self._is_closed:
            session = self._session = Session(self.options, self, is_interactive=True)
            error = None
            try:
                self._listener.on_start()
                run_cell(session, self._source, self.state.namespace, self.filename, future_flags=self._flags)
            except BaseException as raised:
                error = raised
            self._session, self.is_playing = None, False
            if not self._must_stop:
                self._attempt(self._listener.on_stop, session.report, True, error)
            while not self._must_stop:
                self._run_queued(None)
                with self._changed:
                    self._wait()
            self._is_reset = False
            if not self._is_closed:
                self._attempt(self.state.reset)

    def _wait(self, seconds: float | None = None) -> None:
        """Until there is something to do. The caller holds `_changed`."""
        if not (self._queued or self._must_stop):
            self.is_at_rest = seconds is None
            self._changed.notify_all()
            self._changed.wait(seconds)

    def _attempt(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:  # The thread has to go on answering.
            self._listener.on_error(error)

    def _run_queued(self, progress: Progress | None) -> None:
        while self._queued:
            self._attempt(self._queued.popleft(), progress)

    def __call__(self, progress: Progress) -> None:
        session = self._session
        assert session is not None
        self._listener.on_progress(progress)
        has_reported_pause = False
        while True:
            if self._must_stop:
                raise _Stopped
            if self._queued or not self.is_playing:
                session.mirrors.release()
                self._run_queued(progress)
            if progress.is_last:
                return
            with self._changed:
                if self._steps_asked:
                    self._steps_asked, session.most_iterations = self._steps_asked - 1, 1
                    break
                early = self._last_frame + FRAME_SECONDS - time.monotonic() if self.steps_per_frame else 0
                if self.is_playing and early <= 0:
                    session.most_iterations = self.steps_per_frame
                    break
                if self.is_playing or has_reported_pause:
                    self._wait(early if self.is_playing else None)
                    continue
            self._listener.on_stop(session.report, False, None)
            has_reported_pause = True
        self._last_frame = time.monotonic()
        session.switch(self.options)
