"""What the ranks of a notebook do on its word. They keep their objects by the numbers that it gives."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.mpi.rank.slab import Slab
from stencil_nb.compile.float_errors import FloatError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule_settings import ScheduleSettings

if TYPE_CHECKING:
    from stencil_nb.compile.backends.mpi.rank.executable import RankLaunch

Command = tuple[Callable[..., Any], tuple[Any, ...]]
_kept: dict[int, Any] = {}


@dataclass(frozen=True)
class State:
    """Of a launch. Symbols are given by their positions in `ends_of` its program."""

    iterations: int
    ended: bool
    failed: bool
    stored: bool
    float_errors: FloatError
    scalars: dict[int, Any]
    memories: dict[int, int]
    """For each buffer: the position of the input that it names, or else an address, negated."""
    kernels: list[KernelSummary]


def ends_of(program: ir.Program) -> list[ir.Symbol]:
    return list(dict.fromkeys([*program.inputs, *program.outputs]))


def obey(commands: list[Command]) -> Any:
    return [function(*arguments) for function, arguments in commands][-1]


def drop(number: int) -> None:
    _kept.pop(number, None)


def build(
    number: int, program: ir.Program, threads: int | None, fast_math: bool, settings: ScheduleSettings
) -> tuple[float, int, list[KernelSummary]]:
    from stencil_nb.compile.backends.mpi.rank.executable import (
        RankExecutable,  # The notebook itself never starts MPI.
    )

    executable = RankExecutable(program, threads, fast_math, settings)
    _kept[number] = executable, ends_of(program)
    return executable.native.compile_seconds, executable.native.threads, executable.kernels


def take(number: int, values: np.ndarray, axis: int | None) -> None:
    _kept[number] = slab = Slab.of_zeros(values.shape, values.dtype, axis)
    slab.values[...] = values


def give(number: int, is_wanted: bool) -> np.ndarray | None:
    return np.ascontiguousarray(_kept[number].values) if is_wanted else None


def start(number: int, built: int, scalars: dict[int, Any], slabs: dict[int, int]) -> None:
    from stencil_nb.compile.backends.mpi.rank.executable import RankLaunch

    executable, ends = _kept[built]
    arrays = {ends[position]: _kept[slab] for position, slab in slabs.items()}
    _kept[number] = RankLaunch(executable, {ends[k]: value for k, value in scalars.items()}, arrays), built


def advance(number: int, counters: range, final: bool) -> State:
    launch: RankLaunch = _kept[number][0]
    executable, ends = _kept[_kept[number][1]]
    iterations, native = launch.advance(counters, final), launch.native
    scalars, memories = {}, {}
    for symbol in executable.decomposition.program.outputs:
        if isinstance(symbol, ir.Var):
            scalars[ends.index(symbol)] = native.scalar(symbol)
            continue
        with contextlib.suppress(KeyError):  # No branch has given it an array.
            source = launch.input_in(symbol)
            memories[ends.index(symbol)] = (
                ends.index(source) if source else -launch.memory(symbol).ctypes.data
            )
    status = native.ended, native.failed, native.stored, native.float_errors()
    return State(iterations, *status, scalars, memories, executable.kernels)


def keep_result(number: int, launched: int, position: int) -> None:
    launch, built = _kept[launched]
    _kept[number] = launch.result(_kept[built][1][position])


def checkpoint(number: int, launched: int) -> None:
    _kept[number] = _kept[launched][0].checkpoint()


def restore(number: int) -> None:
    _kept[number]()
