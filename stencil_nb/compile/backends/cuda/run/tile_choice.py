"""Whether a loop runs in tiles, and in which: compile the model's best behind the run, and time them on it.

A loop starts without tiles, and keeps them only if they win by the clock. Settings that ask for
tiles, and `tune=off`, take the model's best plan from the first step instead.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.autotune import Tuner
from stencil_nb.compile.backends.cuda.codegen.module import Module
from stencil_nb.compile.backends.cuda.codegen.tiles.gathering import TiledPhase
from stencil_nb.compile.backends.cuda.codegen.tiles.kernel import TileKernel
from stencil_nb.compile.backends.cuda.codegen.tiles.selection import best_kernels, without_tiles
from stencil_nb.compile.backends.cuda.devices.protocol import Hardware
from stencil_nb.compile.errors import TargetError
from stencil_nb.system.background import Job, worker

_RIVALS, _NO_TILES = 3, "depth=1"
_WORTH_COMPILING = 0.02
"""The seconds that a loop has run, or is about to, from which a later step or run may gain by tiles."""


class TileChoice:
    """For one loop, in all the runs of a program."""

    def __init__(
        self, module: Module, phase: TiledPhase, hardware: Hardware, fast_math: bool, load: Callable[..., Any]
    ) -> None:
        """`load` takes a source and the names of its kernels."""
        self.phase, self._module, self._hardware = phase, module, hardware
        self._fast_math, self._load = fast_math, load
        self._single = without_tiles(module, phase, hardware.properties)
        self._kernels: dict[str, TileKernel] = {}
        """By their settings."""
        self._functions: dict[TileKernel, Any] = {}
        self._tuner: Tuner[str] | None = None
        self._job: Job[list[TileKernel]] | None = None
        self._seconds = 0.0
        self._reason = "the run was too short to try tiles"
        self.is_short_of_memory = False
        settings = module.settings
        if settings.asks_for_tiles or not settings.tune:
            self._begin_trials(self._compile(1), [])
            self._reason = "no tile fits" if settings.asks_for_tiles else self._reason
            for kernel in self._kernels.values():
                self.function(kernel)
        elif not hardware.has_true_clock:
            self._tuner, self._reason = Tuner([_NO_TILES], None), "emulation cannot time tiles"

    def _compile(self, most: int) -> list[TileKernel]:
        def spills(source: str) -> bool:
            with worker.without_the_gil():
                return self._hardware.spills(source, self._fast_math)

        kernels = best_kernels(self._module, self.phase, self._hardware.properties, spills)
        return list(itertools.islice(kernels, most))

    def _begin_trials(self, kernels: list[TileKernel], others: list[str]) -> None:
        self._kernels = {kernel.solution.settings: kernel for kernel in kernels}
        sizes = [list(kernel.code.sizes.values()) for kernel in kernels]
        key = self._hardware.name, self._module.source, self._fast_math, list(self._kernels), sizes
        self._tuner = Tuner([*others, *self._kernels] or [_NO_TILES], key)
        self._reason = "" if kernels else "the model finds no tiles that are faster"

    def expect(self, iterations: int) -> None:
        """Before a batch, with so many iterations still to come."""
        if self._tuner:
            return
        if self._job and self._job.done.is_set():
            try:
                self._begin_trials(self._job.result(), [_NO_TILES])
            except TargetError as error:
                self._tuner, self._reason = Tuner([_NO_TILES], None), str(error).partition("\n")[0]
        elif self._job or self._seconds + iterations * self._single.seconds > _WORTH_COMPILING:
            self._job = self._job or Job(lambda: self._compile(_RIVALS))
            self._job.leave, self._reason = math.inf, "its tiles were still being compiled"
            worker.submit(self._job)

    @property
    def is_compiling(self) -> bool:
        """Or has yet to begin to."""
        return self._tuner is None

    @property
    def is_on_trial(self) -> bool:
        return bool(self._tuner and self._tuner.on_trial)

    @property
    def best(self) -> TileKernel | None:
        return self._kernels.get(self._tuner.best) if self._tuner and not self.is_short_of_memory else None

    @property
    def candidate(self) -> TileKernel | None:
        """The one that is on trial. None is the loop without tiles."""
        return self._kernels.get(self._tuner.on_trial or "") if self._tuner else None

    def function(self, kernel: TileKernel) -> Any:
        if kernel not in self._functions:
            self._functions[kernel] = self._load(self._module.source_with(kernel), (kernel.name,))[
                kernel.name
            ]
        return self._functions[kernel]

    def record(self, kernel: TileKernel | None, iterations: int, seconds: float, is_trial: bool) -> None:
        self._seconds += seconds
        if is_trial and self._tuner:
            self._tuner.record(kernel.solution.settings if kernel else _NO_TILES, seconds / iterations)

    @property
    def revision(self) -> Hashable:
        return self.best, self._tuner and self._tuner.basis, self._reason, self.is_short_of_memory

    def __str__(self) -> str:
        """For the report."""
        kernel, bound = self.best, f"the model's bound is {self._single.bound}"
        if self.is_short_of_memory:
            return f"{_NO_TILES}, because the device has no memory for the tiles' spare arrays"
        if self._reason and not kernel:
            return f"{_NO_TILES}, because {self._reason}; {bound}"
        assert self._tuner
        if kernel is None:
            return f"{_NO_TILES}, by {self._tuner.basis}: tiles were no faster; {bound}"
        solution, depth = kernel.solution, kernel.solution.plan.depth
        trips = f"{depth} trips in each pass" if depth > 1 else "one pass"
        share = solution.estimate.bytes / max(self._single.bytes, 1)
        return (
            f"{solution.settings}, by {self._tuner.basis}: {trips} over memory, "
            f"with {share:.2f} of the bytes; the model's bound is {solution.estimate.bound}"
        )


def with_schedules(module: Module, choices: Sequence[TileChoice]) -> list[KernelSummary]:
    """A module's kernels. A pass that is in use stands in the place of those that then run only seldom."""
    found = {summary.name: summary for summary in module.kernels}
    texts = {counter: f"{_NO_TILES}, because {reason}" for counter, reason in module.untiled.items()}
    texts |= {choice.phase.loop.step.loop.counter: str(choice) for choice in choices if not choice.best}
    for counter, text in texts.items():
        for source in module.kernels_in(counter)[:1]:
            found[source.name] = replace(found[source.name], schedule=text)
    for choice in (choice for choice in choices if choice.best):
        phase, depth = choice.phase, choice.best.solution.plan.depth if choice.best else 1
        first, *others = [source.name for source in module.replaced_by(phase)] or [phase.name]
        found[first] = KernelSummary(
            phase.name, phase.spans, "", schedule=str(choice), iterations_in_a_pass=depth
        )
        for name in others:
            del found[name]
        if control := found.pop("control", None):
            spans = tuple(span for span in control.spans if span not in phase.spans)
            found |= {"control": replace(control, spans=spans)} if spans or control.serial else {}
    return list(found.values())
