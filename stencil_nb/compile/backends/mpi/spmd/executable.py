"""A program over distributed arrays, which every rank of a script calls for itself."""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Callable, Hashable
from typing import Any

from stencil_nb.compile.backends import KernelSummary, Request
from stencil_nb.compile.backends.mirrors import Mirrors, Placement
from stencil_nb.compile.backends.mpi.explain import of_all_ranks
from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.backends.mpi.rank.executable import RankExecutable, RankLaunch
from stencil_nb.compile.backends.mpi.rank.local_array import LocalArray
from stencil_nb.compile.backends.mpi.spmd import agreement
from stencil_nb.compile.distribute.distribution import RankGrid
from stencil_nb.compile.distribute.partition import buffers_among
from stencil_nb.compile.errors import TargetError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import block_work
from stencil_nb.compile.schedule_settings import ScheduleSettings

_WORK_PER_CALL = 10**10
"""For each rank, between two looks for an interrupt. The ranks have to agree on it, so it is not timed."""
_COMPARED_ELEMENTS = 4096
"""Of each NumPy array at each launch, which may read only a few of them."""


class _Ranks:
    """The device that the report names. Nothing is ever copied to it."""

    def __init__(self, count: int) -> None:
        self.name = f"{count} rank{'s' * (count > 1)}"

    def copy_bandwidth(self) -> None:
        return None


class Executable:
    def __init__(
        self,
        program: ir.Program,
        grid: RankGrid,
        threads: int | None,
        fast_math: bool,
        settings: ScheduleSettings,
    ) -> None:
        ranks = world.communicator().size
        if len(grid) > 1 and math.prod(grid) != ranks:
            name = "x".join(map(str, grid))
            raise TargetError(f"mpi:{name} needs {math.prod(grid)} ranks, and the script has {ranks}")
        self._has_grid = len(grid) > 1
        self.rank = RankExecutable(
            program, grid if self._has_grid else (ranks,), threads, fast_math, settings
        )
        self.compile_seconds, self.threads = self.rank.native.compile_seconds, self.rank.native.threads
        self.device: Any = _Ranks(ranks)
        read = {symbol for statement in walk.statements(program.body) for symbol in walk.reads(statement)}
        replicated = (b for b in buffers_among(program.inputs) if b in read and b not in program.sharded)
        self.tables = [b for b in replicated if not self.rank.decomposition.partition.is_written(b)]
        """The NumPy arrays that are only read. One that is written may start as `np.empty`."""
        work, depth = block_work(program.loop.body if program.loop else ()), self.rank.decomposition.depth
        self.most_iterations = (_WORK_PER_CALL * ranks // (work + 10_000) // depth + 1) * depth

    @property
    def revision(self) -> Hashable:
        return self.rank.native.revision

    @property
    def kernels(self) -> list[KernelSummary]:
        return of_all_ranks(self.rank.decomposition, self.rank.exchanges, [self.rank.kernels])

    def start(
        self, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> Launch:
        _insist_on_equal({buffer: arrays[buffer] for buffer in self.tables})
        return Launch(self, scalars, arrays)

    def staying(self, parts: dict[ir.Buffer, LocalArray]) -> list[ir.Buffer]:
        """The arrays that must not move, since the script has a view of one or knows where one lies.

        Only a grid that is asked for overrides what the script knows. Arrays that are used together stay
        together, so that their blocks go on matching.
        """
        stored = self.rank.decomposition.partition.stored
        if any(part.distribution != stored(buffer) for buffer, part in parts.items()):
            is_held = any(p.is_lent or (p.is_box_known and not self._has_grid) for p in parts.values())
            if agreement.allreduce_min([not is_held]) == [False]:
                return list(parts)
        return [buffer for buffer, part in parts.items() if part.is_lent]


def _insist_on_equal(tables: dict[ir.Buffer, Placement]) -> None:
    """Ranks with different coefficients would give a wrong result, or take different branches and hang."""
    if not tables:
        return
    sums = [_checksum(placement) for placement in tables.values()]
    least = agreement.allreduce_min([*sums, *(-each for each in sums)])
    for buffer, lowest, minus_highest in zip(tables, least, least[len(sums) :], strict=False):
        if lowest != -minus_highest:
            raise agreement.OutOfStep(
                f"the NumPy array {buffer.name} differs between the ranks. Make it alike on all of them, "
                "with one seed if it is random, or give one rank's to distributed.scatter."
            )


def _checksum(placement: Placement) -> int:
    samples = (array.flat[:: array.size // _COMPARED_ELEMENTS + 1] for array in placement.members)
    return sum({zlib.crc32(sample.tobytes()) for sample in samples})


class Launch:
    device_seconds = 0.0
    interruption: BaseException | None = None

    def __init__(
        self, executable: Executable, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement]
    ) -> None:
        self._executable, sharded = executable, executable.rank.decomposition.program.sharded
        self._inputs: dict[ir.Buffer, Any] = {buffer: place.members[0] for buffer, place in arrays.items()}
        shardings = {buffer: self._inputs[buffer].__sharding__() for buffer in sharded}
        self._new_array = next(iter(shardings.values())).new_array
        self._results: dict[int, Any] = {}
        self._creation_number = next(agreement.creation_numbers)
        parts = {buffer: sharding.local for buffer, sharding in shardings.items()}
        doubles = {buffer: copy.copy(parts[buffer]) for buffer in executable.staying(parts)}
        self._launch = RankLaunch(executable.rank, scalars, arrays | parts | doubles)
        self._copies_back = [
            (double, parts[buffer])
            for buffer, double in doubles.items()
            if executable.rank.decomposition.partition.is_written(buffer)
        ]
        """A double shares its array's memory, unless the launch has had to move it."""
        self.scalar, self.float_errors = self._launch.scalar, self._launch.float_errors
        self._copy_status()

    def _copy_status(self) -> None:
        native = self._launch.native
        self.ended, self.abandoned = native.ended, native.abandoned
        self.failed, self.stored = native.failed, native.stored

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        chosen = counters[: self._executable.most_iterations]
        iterations = self._launch.advance(chosen, final and len(chosen) == len(counters))
        for double, part in self._copies_back:
            double.copy_to(world.communicator(), part)
        self._copy_status()
        # One rank may have no statement that waits for the final iteration, but all have to take it.
        is_deferred = self._executable.rank.decomposition.program.has_final_iteration
        self.stored = not is_deferred or (final and iterations == len(counters))
        return iterations

    def checkpoint(self) -> Callable[[], None]:
        restore_rank = self._launch.checkpoint()
        saved = [(part.values, part.values.copy()) for _, part in self._copies_back]

        def restore() -> None:
            restore_rank()
            for values, before in saved:
                values[...] = before
            self._copy_status()

        return restore

    def array(self, buffer: ir.Buffer) -> Any:
        if source := self._launch.input_in(buffer):
            return self._inputs[source]
        memory = self._launch.memory(buffer)
        if self._executable.rank.decomposition.partition.is_split(buffer) and id(memory) not in self._results:
            self._results[id(memory)] = self._new_array(
                self._launch.result(buffer), buffer, self._creation_number
            )
        return self._results.get(id(memory), memory)
