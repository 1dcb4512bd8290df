"""A run's copies of NumPy's arrays: only what it needs goes up, and only what it wrote comes back."""

from collections.abc import Callable, Mapping

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.cuda.devices.protocol import Hardware
from stencil_nb.compile.backends.cuda.usage import Usage
from stencil_nb.compile.backends.mirrors import Mirror, Mirrors, Placement
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.nodes import Buffer


class Transfers:
    def __init__(self, mirrors: Mirrors, hardware: Hardware, usages: Mapping[Buffer, Usage]) -> None:
        self._mirrors, self._hardware, self._usages = mirrors, hardware, usages
        self._written: list[tuple[Mirror, Box | None]] = []
        self._filling: list[tuple[Mirror, Usage]] = []
        """These have nothing of the host's, so only what is known to have been stored may come back."""

    def of_input(self, buffer: Buffer, placement: Placement) -> Mirror:
        usage, mirrors = self._usages[buffer], self._mirrors
        mirror = mirrors.in_part(self._hardware, buffer, placement)
        if mirror.held is None and usage.fills is not None:
            self._filling.append((mirror, usage))
            return mirror
        with mirrors.transferring():
            mirror.hold(usage.touched)
        if usage.written is not None and any(member.flags.writeable for member in placement.members):
            self._written.append((mirror, usage.written))
        return mirror

    def add_result(self, mirror: Mirror) -> None:
        self._written.append((mirror, mirror.held))

    def note(self, finished: range, unfinished: range) -> None:
        """After a batch, with the counters of its iterations."""
        for mirror, box in self._written:
            mirror.note_written(box)
        for mirror, usage in self._filling:
            mirror.note_written(usage.filled_by(finished))
            if (box := usage.filled_by(unfinished)) and boxes.outside(box, mirror.held):
                with self._mirrors.transferring():
                    mirror.note_perhaps_written(box)

    def checkpoint(self) -> Callable[[], None]:
        states = {mirror: (mirror.held, mirror.changed, mirror.dirty) for mirror, _ in self._filling}

        def restore() -> None:
            for mirror, state in states.items():
                mirror.held, mirror.changed, mirror.dirty = state

        return restore
