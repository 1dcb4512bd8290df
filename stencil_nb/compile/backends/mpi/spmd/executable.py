"""A program over distributed arrays, which every rank of a script calls for itself.

A script may ask one rank where its part of an array lies, so no array can move then. Arrays therefore stay in
their slabs, unless the script asks for a grid. A program that needs other blocks works on copies, and so does
a loop that is long enough for the blocks of least surface to repay the copying.
"""

from __future__ import annotations

import contextlib
import copy
import math
import zlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from stencil_nb.compile.backends import KernelSummary, Request
from stencil_nb.compile.backends.host_calls import object_at
from stencil_nb.compile.backends.mirrors import Mirrors, Placement
from stencil_nb.compile.backends.mpi.explain import of_all_ranks
from stencil_nb.compile.backends.mpi.pacing import iteration_work
from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.backends.mpi.rank.executable import RankExecutable, RankLaunch
from stencil_nb.compile.backends.mpi.spmd import agreement
from stencil_nb.compile.capture.state.aliasing import Sharded
from stencil_nb.compile.distribute.distribution import REPLICATED, Cut, Distribution, RankGrid
from stencil_nb.compile.distribute.partition import NotDistributable, buffers_among, default_distribution
from stencil_nb.compile.errors import TargetError
from stencil_nb.compile.float_errors import NO_ERROR, Census, FloatError, census_of
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.cpu.stages import grid_axes
from stencil_nb.compile.schedule_settings import ScheduleSettings

_WORK_PER_CALL = 10**10
"""For each rank, between two looks for an interrupt. The ranks have to agree on it, so it is not timed."""
_COMPARED_ELEMENTS = 4096
"""Of each NumPy array at each launch, which may read only a few of them."""
_COPYING_COST = 4
"""Of an element that goes to another block and back, in elements of a halo."""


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
        gpu: str | None,
    ) -> None:
        ranks = world.communicator().size
        if len(grid) > 1 and math.prod(grid) != ranks:
            name = "x".join(map(str, grid))
            raise TargetError(f"mpi:{name} needs {math.prod(grid)} ranks, and the script has {ranks}")
        self.has_grid = len(grid) > 1
        self._program, self._options = (
            program,
            (grid if self.has_grid else (ranks,), threads, fast_math, settings, gpu),
        )
        stays = self.has_grid or gpu is not None  # A GPU's copies would pass through the host in each batch.
        self._repaid_after = math.inf if stays else _iterations_that_repay_blocks(program, ranks)
        self.rank = self._in_place = RankExecutable(program, *self._options)
        self._in_blocks: RankExecutable | None = None
        self._planned = self.done = 0
        """The iterations of the latest launch."""
        self.compile_seconds, self.threads = self.rank.native.compile_seconds, self.rank.native.threads
        self.device: Any = _Ranks(ranks)
        read = {symbol for statement in walk.statements(program.body) for symbol in walk.reads(statement)}
        replicated = (b for b in buffers_among(program.inputs) if b in read and b not in program.sharded)
        self.tables = [b for b in replicated if not self.rank.decomposition.partition.is_written(b)]
        """The NumPy arrays that are only read. One that is written may start as `np.empty`."""
        work = iteration_work(self.rank.decomposition.program, ranks, gpu)
        self.most_iterations = _WORK_PER_CALL // (work + 10_000 // ranks + 1)

    def expect(self, iterations: int) -> None:
        """All ranks call this before a launch. If the last stopped early, as to print, so may this one."""
        if self._repaid_after == math.inf:
            return
        likely = min(iterations, self.done) if self.done < self._planned else iterations
        self._planned, self.done = iterations, 0
        # One rank may have captured the program anew, and so have less to go by.
        repays, is_built = agreement.allreduce_min([likely > self._repaid_after, bool(self._in_blocks)])
        if repays and not is_built:
            unplaced = replace(self._program, sharded=dict.fromkeys(self._program.sharded, REPLICATED))
            try:
                self._in_blocks = RankExecutable(unplaced, *self._options)
            except NotDistributable:  # All ranks find that alike, before any message.
                self._repaid_after = math.inf
        self.rank = self._in_blocks if repays and self._in_blocks else self._in_place

    @property
    def revision(self) -> Hashable:
        return self.rank, self.rank.native.revision

    @property
    def kernels(self) -> list[KernelSummary]:
        return of_all_ranks(self.rank.decomposition, self.rank.exchanges, [self.rank.kernels])

    def start(
        self, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> Launch:
        _insist_on_equal({buffer: arrays[buffer] for buffer in self.tables})
        return Launch(self, scalars, arrays)


def _iterations_that_repay_blocks(program: ir.Program, ranks: int) -> float:
    """Infinite unless the largest array is in slabs, and blocks would leave a rank less to do in a step."""
    buffer = max(program.sharded, key=lambda each: each.size)

    def elements(distribution: Distribution) -> int:
        """Of the largest block and its faces."""
        sides = [len(side) for side in distribution.box(buffer.shape, ranks - 1)]
        faces = (min(cut.parts - 1, 2) * math.prod(sides) // sides[cut.axis] for cut in distribution.cuts)
        return math.prod(sides) + sum(faces)

    blocks = Distribution.in_blocks(buffer.shape, grid_axes(buffer) or [0], (ranks,))
    saved = elements(default_distribution(buffer, ranks)) - elements(blocks)
    is_open = program.loop and all(given == _slabs_of(each) for each, given in program.sharded.items())
    return _COPYING_COST * buffer.size / ranks / saved if is_open and saved > 0 else math.inf


def _slabs_of(buffer: ir.Buffer) -> Distribution:
    return default_distribution(buffer, world.communicator().size).transposed(ir.memory_order(buffer))


def _pattern(distribution: Distribution) -> set[Cut]:
    """What an array has in common with its transposes, and with what is computed from it."""
    return {cut._replace(axis=0) for cut in distribution.cuts}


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
        self._executable, self._decomposition = executable, executable.rank.decomposition
        partition, sharded = self._decomposition.partition, self._decomposition.program.sharded
        self._inputs: dict[ir.Buffer, Any] = {buffer: place.members[0] for buffer, place in arrays.items()}
        shardings = {buffer: self._inputs[buffer].__sharding__() for buffer in sharded}
        self._new_array = next(iter(shardings.values())).new_array
        self._results: dict[int, Any] = {}
        self._creation_number = next(agreement.creation_numbers)
        parts = {buffer: sharding.local for buffer, sharding in shardings.items()}
        moving = [buffer for buffer, part in parts.items() if part.distribution != partition.stored(buffer)]
        lent = [buffer for buffer, part in parts.items() if part.is_lent]
        # Arrays that are used together go to a grid together, so that their blocks go on matching.
        if moving and executable.has_grid and agreement.allreduce_min([not lent]) == [True]:
            moving = []
        patterns = [] if moving else [_pattern(part.distribution) for part in parts.values()]
        self._strays = [
            buffer
            for buffer in filter(partition.is_split, buffers_among(self._decomposition.outputs))
            if not executable.has_grid and partition.stored(buffer) != _slabs_of(buffer)
            if _pattern(partition.stored(buffer)) not in patterns
        ]
        """The results that the script is to get in slabs, and that are computed in other blocks."""
        doubles = {buffer: copy.copy(parts[buffer]) for buffer in moving + lent}
        calls = executable.rank.own.calls.values()
        matrices = {variable: object_at(scalars[variable]) for call in calls for variable in call.objects}
        if matrices:
            agreement.agree_on(
                "a product with a sparse matrix", [each.identity for each in matrices.values()]
            )
        self._launch = RankLaunch(executable.rank, scalars, arrays | parts | doubles, matrices)
        self._copies_back = [
            (doubles[b], parts[b]) for b in parts if b in doubles and partition.is_written(b)
        ]
        """A double shares its array's memory, unless the launch has had to move it."""
        self.scalar, self.float_errors = self._launch.scalar, self._launch.float_errors
        self._copy_status()

    def _copy_status(self) -> None:
        native = self._launch.native
        self.ended, self.abandoned = native.ended, native.abandoned
        self.failed, self.stored = native.failed, native.stored

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        depth = self._decomposition.depth
        chosen = counters[: (self._executable.most_iterations // depth + 1) * depth]
        iterations = self._launch.advance(chosen, final and len(chosen) == len(counters))
        self._executable.done += iterations
        for double, part in self._copies_back:
            double.copy_to(world.communicator(), part)
        self._copy_status()
        # One rank may have no statement that waits for the final iteration, but all have to take it.
        is_deferred = self._decomposition.program.has_final_iteration
        self.stored = not is_deferred or (final and iterations == len(counters))
        if self._strays and (self.stored or self.abandoned):
            self._bring_strays_home()
        return iterations

    def _bring_strays_home(self) -> None:
        """Here all ranks take part. One alone may ask for a result."""
        self._results = {}
        for buffer in self._strays:
            with contextlib.suppress(KeyError):  # No branch has given it an array.
                self.array(buffer)

    def checkpoint(self) -> Callable[[], None]:
        restore_rank = self._launch.checkpoint()
        saved = [(part.values, part.values.copy()) for _, part in self._copies_back]
        results = self._results

        def restore() -> None:
            restore_rank()
            for values, before in saved:
                values[...] = before
            self._results = results
            self._copy_status()

        return restore

    def underflows(self) -> FloatError:
        """Among the flags that `float_errors` has last read."""
        return FloatError.UNDERFLOW if getattr(self._launch.native, "has_underflowed", False) else NO_ERROR

    def census(self, of_results: bool) -> Census:
        """Over all ranks: of the inputs, or of all that has been written."""
        partition, outputs = self._decomposition.partition, self._decomposition.outputs
        held = [a for b, a in self._inputs.items() if not of_results or partition.is_written(b)]
        for symbol in outputs if of_results else ():
            with contextlib.suppress(KeyError):  # No branch has given it an array.
                held.append(self.array(symbol) if isinstance(symbol, ir.Buffer) else self.scalar(symbol))
        own = (a.__sharding__().local.values if isinstance(a, Sharded) else a for a in held)
        return Census(
            *map(sum, zip(*world.communicator().allreduce([Census(), *map(census_of, own)]), strict=True))
        )

    def array(self, buffer: ir.Buffer) -> Any:
        if source := self._launch.input_in(buffer):
            return self._inputs[source]
        memory = self._launch.memory(buffer)
        if self._decomposition.partition.is_split(buffer) and id(memory) not in self._results:
            part = self._launch.result(buffer)
            if buffer in self._strays:
                part.redistribute(world.communicator(), _slabs_of(buffer))
            self._results[id(memory)] = self._new_array(part, buffer, self._creation_number)
        return self._results.get(id(memory), memory)
