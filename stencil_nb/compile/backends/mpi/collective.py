"""A program over distributed arrays, which every rank of a script calls for itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from stencil_nb.compile.backends import KernelSummary, Request
from stencil_nb.compile.backends.mirrors import Mirrors, Placement
from stencil_nb.compile.backends.mpi import agreement, world
from stencil_nb.compile.backends.mpi.describing import of_all_ranks
from stencil_nb.compile.backends.mpi.rank import RankExecutable, RankLaunch
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.cost import block_work
from stencil_nb.compile.schedule.wishes import Wishes

_WORK_PER_CALL = 10**10
"""For each rank, between two looks for an interrupt. The ranks have to agree on it, so it is not timed."""


class _Ranks:
    """The place of the arrays, for the report. Nothing is ever copied to it."""

    def __init__(self, count: int) -> None:
        self.name = f"{count} rank{'s' * (count > 1)}"

    def copy_bandwidth(self) -> None:
        return None


class Executable:
    def __init__(self, program: ir.Program, threads: int | None, fast_math: bool, wishes: Wishes) -> None:
        self.rank, ranks = RankExecutable(program, threads, fast_math, wishes), world.communicator().size
        self.compile_seconds, self.threads = self.rank.native.compile_seconds, self.rank.native.threads
        self.device: Any = _Ranks(ranks)
        trips = _WORK_PER_CALL * ranks // (block_work(program.loop.body if program.loop else ()) + 10_000)
        self.most_trips = (trips // self.rank.decomposition.depth + 1) * self.rank.decomposition.depth

    @property
    def revision(self) -> Hashable:
        return self.rank.native.revision

    @property
    def kernels(self) -> list[KernelSummary]:
        return of_all_ranks(self.rank.decomposition, [self.rank.kernels])

    def start(
        self, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> Launch:
        return Launch(self, scalars, arrays)


class Launch:
    device_seconds = 0.0
    interruption: BaseException | None = None

    def __init__(
        self, executable: Executable, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement]
    ) -> None:
        self._executable, spread = executable, executable.rank.decomposition.program.spread
        self._inputs: dict[ir.Buffer, Any] = {buffer: place.members[0] for buffer, place in arrays.items()}
        self._kind = type(self._inputs[next(iter(spread))])
        self._results: dict[int, Any] = {}
        self._birth = next(agreement.births)
        self._launch = RankLaunch(
            executable.rank, scalars, arrays | {b: self._inputs[b]._slab for b in spread}
        )
        self.scalar = self._launch.native.scalar
        self._look()

    def _look(self) -> None:
        native = self._launch.native
        self.ended, self.abandoned, self.failed, self.stored = (
            native.ended,
            native.abandoned,
            native.failed,
            native.stored,
        )

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        chosen = counters[: self._executable.most_trips]
        trips = self._launch.advance(chosen, final and len(chosen) == len(counters))
        self._look()
        # One rank may have no statement that waits for the final trip, but all have to take it.
        self.stored = not self._executable.rank.decomposition.program.has_final_trip or (
            final and trips == len(counters)
        )
        return trips

    def checkpoint(self) -> Callable[[], None]:
        restore_rank = self._launch.checkpoint()

        def restore() -> None:
            restore_rank()
            self._look()

        return restore

    def array(self, buffer: ir.Buffer) -> Any:
        if source := self._launch.input_in(buffer):
            return self._inputs[source]
        memory = self._launch.memory(buffer)
        axis = self._executable.rank.decomposition.splitting.axis(buffer)
        if axis is not None and id(memory) not in self._results:
            self._results[id(memory)] = self._kind._of_slab(
                self._launch.result(buffer), buffer, axis, self._birth
            )
        return self._results.get(id(memory), memory)
