"""Carry what a background thread has to show over to the kernel's own thread. Its other half is mailbox.js.

Colab is reported to drop what a kernel sends from any other thread. So a run only posts its updates here.
For as long as more may come the browser asks for them, and they go out in answer. That also keeps to one
frame in flight, however slow the browser or the network is.
"""

import threading
from collections.abc import Callable
from pathlib import Path

import anywidget
import traitlets


class Mailbox(anywidget.AnyWidget):
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")

    is_expecting = traitlets.Bool(True).tag(sync=True)
    """Whether the browser should go on asking."""

    def __init__(self, is_at_rest: Callable[[], bool], on_error: Callable[[Exception], None]) -> None:
        """`is_at_rest` tells that nothing will be posted until a control is used."""
        super().__init__()
        self._is_at_rest, self._on_error = is_at_rest, on_error
        self._posted: dict[object, Callable[[], object]] = {}
        self._posting, self._delivering = threading.Lock(), threading.RLock()
        self.on_msg(lambda *message: self._answer())

    def post(self, topic: object, update: Callable[[], object]) -> None:
        """From any thread. It replaces an update on the same topic that is still waiting."""
        with self._posting:
            self._posted[topic] = update

    def expect(self) -> None:
        """Call this after giving the run something to do."""
        with self._delivering:
            self.is_expecting = True

    def deliver(self) -> None:
        with self._delivering:
            is_last = self._is_at_rest()
            with self._posting:
                updates, self._posted = self._posted, {}
            for update in updates.values():
                try:
                    update()
                except Exception as error:  # The other updates still have to go.
                    self._on_error(error)
            self.is_expecting = not is_last

    def _answer(self) -> None:
        self.deliver()
        self.send("delivered")
