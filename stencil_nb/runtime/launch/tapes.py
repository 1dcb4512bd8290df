"""The host's side of a launch's channels: see `compile/capture/state/channels.py`.

No batch is longer than the tapes last. Draws are made before it, and the other effects follow it.
"""

from stencil_nb.compile.backends import Launch
from stencil_nb.compile.backends.mirrors import Mirrors, Placement, new_array
from stencil_nb.compile.capture.state.channels import Channel, Role
from stencil_nb.compile.capture.syntax.rows import numbers_of
from stencil_nb.runtime.dispatch.outcomes import Ready
from stencil_nb.runtime.launch.draws import Draws
from stencil_nb.runtime.launch.journal import Journal

_FIRST_DRAWS_SECONDS = 0.002
"""Of NumPy's time. A loop may end early, so the draws ahead of it grow from this with what it has used."""


class Tapes:
    def __init__(self, ready: Ready, mirrors: Mirrors) -> None:
        channels, values = ready.lowered.capture.channels, ready.match.values
        self._mirrors, self._is_in_place = mirrors, ready.build.main.device is None
        self._arrays = {tape: new_array(tape) for each in channels for tape in each.tapes}
        if not self._is_in_place:  # A device counts the NaNs in all its inputs.
            for array in self._arrays.values():
                array[...] = 0
        self.placements = {tape: Placement([array], 0) for tape, array in self._arrays.items()}
        self._draws = [(c, Draws(c, self._arrays, values)) for c in channels if c.role is Role.GENERATOR]
        # Output comes last: only it can fail, as on a full disk, and the lists are then complete.
        logs = [
            channel for role in (Role.CONTAINER, Role.OUTPUT) for channel in channels if channel.role is role
        ]
        self._journals = [(channel, Journal(channel, self._arrays, values)) for channel in logs]
        self._used = [0] * len(self._draws)
        self._most = min(channel.iterations for channel in channels)
        self._ahead = int(_FIRST_DRAWS_SECONDS / max(ready.lowered.estimates.numpy_seconds, 1e-6)) + 1
        self.has_output = any(channel.role is Role.OUTPUT for channel in channels)
        if self.run_out:  # A device gets its draws once, before its launch.
            self._draw_for(min(len(numbers_of(values[2])), self._most))

    def _draw_for(self, iterations: int) -> None:
        for (channel, draws), used in zip(self._draws, self._used, strict=True):
            draws.draw_until(used + iterations * channel.most_in_an_iteration, used)

    def prepare(self, iterations: int) -> int:
        """How many of so many iterations may run next."""
        iterations = min(iterations, self._most)
        if self._draws and self._is_in_place:
            iterations = min(iterations, self._ahead)
            self._draw_for(iterations)
            self._ahead = min(4 * self._ahead, self._most)
        return min(iterations, self._iterations_drawn_for)

    @property
    def _iterations_drawn_for(self) -> int:
        each = zip(self._draws, self._used, strict=True)
        return min(((d.drawn - used) // c.most_in_an_iteration for (c, d), used in each), default=self._most)

    @property
    def run_out(self) -> bool:
        """Whether the launch has to end when the draws at hand do."""
        return bool(self._draws) and not self._is_in_place

    @property
    def have_run_out(self) -> bool:
        return self.run_out and not self._iterations_drawn_for

    def catch_up(self, launch: Launch) -> None:
        """After a batch of which some iterations stand."""

        def count(channel: Channel) -> int:
            return int(launch.scalar(channel.count_at_head if launch.abandoned else channel.count))

        self._used = [count(channel) for channel, _ in self._draws]
        for channel, journal in self._journals:
            if (now := count(channel)) > journal.done:
                if not self._is_in_place:
                    self._mirrors.download(*(self._arrays[tape] for tape in channel.tapes))
                journal.carry_out(now)

    def close(self) -> None:
        for (_, draws), used in zip(self._draws, self._used, strict=True):
            draws.take_back(used)
