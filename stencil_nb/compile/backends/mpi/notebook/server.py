"""The commands that a notebook sends to its ranks. A rank keeps each object under the notebook's number."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.mpi.algebra.sparse import Received
from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.backends.mpi.rank.local_array import LocalArray
from stencil_nb.compile.backends.remote_field import Picks
from stencil_nb.compile.capture.library.sparse.by_rows import Rows
from stencil_nb.compile.distribute.distribution import Distribution, RankGrid
from stencil_nb.compile.float_errors import FloatError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.schedule_settings import ScheduleSettings

if TYPE_CHECKING:
    from stencil_nb.compile.backends.mpi.rank.executable import RankLaunch

Command = tuple[Callable[..., Any], tuple[Any, ...]]
_objects: dict[int, Any] = {}


@dataclass(frozen=True)
class State:
    """The state of a launch after a call. A symbol is given by its position in `interface_of(program)`."""

    iterations: int
    ended: bool
    failed: bool
    stored: bool
    float_errors: FloatError
    scalars: dict[int, Any]
    memories: dict[int, int]
    """For each buffer: the position of the input that it names, or else an address, negated."""
    kernels: list[KernelSummary]


def interface_of(program: ir.Program) -> list[ir.Symbol]:
    return list(dict.fromkeys([*program.inputs, *program.outputs]))


def run_commands(commands: list[Command]) -> Any:
    return [function(*arguments) for function, arguments in commands][-1]


def drop(number: int) -> None:
    _objects.pop(number, None)


def build(
    number: int,
    program: ir.Program,
    grid: RankGrid,
    threads: int | None,
    fast_math: bool,
    settings: ScheduleSettings,
    gpu: str | None,
) -> tuple[float, int, set[int], list[KernelSummary]]:
    # The import starts MPI, which the notebook's own process never does.
    from stencil_nb.compile.backends.mpi.rank.executable import RankExecutable

    executable = RankExecutable(program, grid, threads, fast_math, settings, gpu)
    _objects[number] = executable, interface_of(program)
    return (
        executable.native.compile_seconds,
        executable.native.threads,
        executable.exchanges,
        executable.kernels,
    )


def allocate(number: int, shape: ir.Shape, dtype: np.dtype, distribution: Distribution) -> None:
    _objects[number] = LocalArray.of_zeros(shape, dtype, distribution, world.communicator().rank)


def upload(number: int, box: Box | None, values: np.ndarray | None) -> None:
    if box is not None:
        _objects[number].view(box)[...] = values


def keep_rows(number: int, *parts: int) -> None:
    """From three arrays: the lengths of the rows, and the entries' columns and values."""
    lengths, columns, values = (_objects[part] for part in parts)
    rows = Rows(np.append(0, lengths.values.cumsum()), columns.values, values.values)
    _objects.setdefault(number, Received()).parts[lengths.box[0]] = rows


def download(number: int, box: Box | None) -> np.ndarray | None:
    return None if box is None else _objects[number].view(box)


def pick(number: int, picks: Picks | None) -> np.ndarray | None:
    return None if picks is None else _objects[number].at(picks)


def extremes(number: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The buckets of a line that meet this rank's part, and its least and its greatest in each."""
    (side,), values = _objects[number].box, _objects[number].values
    buckets = np.arange(side.start // width, -(-side.stop // width) if side else 0)
    starts = np.maximum(buckets * width - side.start, 0)
    with np.errstate(all="ignore"):
        real = abs(values) if values.dtype.kind == "c" else values
        return buckets, np.minimum.reduceat(real, starts), np.maximum.reduceat(real, starts)


def start(number: int, built: int, scalars: dict[int, Any], parts: dict[int, int]) -> None:
    from stencil_nb.compile.backends.mpi.rank.executable import RankLaunch

    executable, interface = _objects[built]
    given = {interface[position]: _objects[part] for position, part in parts.items()}
    variables = {interface[position]: value for position, value in scalars.items()}
    _objects[number] = RankLaunch(executable, variables, given, given), built
    _objects[number][0].float_errors()  # A GPU has no flags, and compares with what it finds now.


def advance(number: int, counters: range, final: bool) -> State:
    launch: RankLaunch = _objects[number][0]
    executable, interface = _objects[_objects[number][1]]
    iterations, native = launch.advance(counters, final), launch.native
    scalars, memories = {}, {}
    for symbol in executable.decomposition.outputs:
        position = interface.index(symbol)
        if isinstance(symbol, ir.Var):
            scalars[position] = launch.scalar(symbol)
            continue
        with contextlib.suppress(KeyError):  # No branch has given it an array.
            source = launch.input_in(symbol)
            memories[position] = interface.index(source) if source else -launch.memory(symbol).ctypes.data
    status = native.ended, native.failed, native.stored, launch.float_errors()
    return State(iterations, *status, scalars, memories, executable.kernels)


def keep_result(number: int, launched: int, position: int) -> None:
    launch, built = _objects[launched]
    _objects[number] = launch.result(_objects[built][1][position])


def checkpoint(number: int, launched: int) -> None:
    _objects[number] = _objects[launched][0], _objects[launched][0].checkpoint()


def restore(number: int) -> None:
    launch, go_back = _objects[number]
    go_back()
    launch.float_errors()
