"""A program that is no loop, and is brief, as one straight-line function from the host's values to results.

A `Launch` can pause, resume and roll back, and setting that up takes longer than a small region runs. Where
the host wants none of it, this function does the rest of what a launch does, on the same blocks:

    own0 = ndarray(...)
    block = take()
    pack(block.memory, state_at, address_of(values[5]), address_of(own0), 64, values[9], ...)
    flags = block.run_in_caller()
    return Finished(unpack(block.memory, results_at), flags, ...)
"""

from __future__ import annotations

import functools
import time
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from stencil_nb.compile.backends.control_flow import DirectCall
from stencil_nb.compile.backends.numba.codegen.module import ABANDONED, SCRATCH
from stencil_nb.compile.backends.numba.run import scratch, sticky_flags, thread_pool
from stencil_nb.compile.backends.numba.run.cells import Layout
from stencil_nb.compile.backends.numba.support.table_layout import Team
from stencil_nb.compile.capture.state.aliasing import DATA_OFFSET, read_pointer
from stencil_nb.compile.float_errors import FloatError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.system.straight_line import FunctionWriter

if TYPE_CHECKING:
    from stencil_nb.compile.backends.numba.run.executable import Executable
    from stencil_nb.compile.backends.numba.run.tuning import Tuning

_OWN_SCRATCH = 1 << 16
"""So many bytes stay with a block, since to borrow them would take a tenth of the call."""


class Finished:
    """What is left of a direct call. It reads as a launch does that has run."""

    ended = abandoned = False
    stored = True
    interruption: BaseException | None = None
    flags: int
    results: tuple[Any, ...]
    positions: dict[Hashable, int]
    arrays: dict[int, np.ndarray]
    """By their addresses."""
    failed: bool
    is_plain: bool

    def float_errors(self) -> FloatError:
        return sticky_flags.errors_in(self.flags)

    def scalar(self, variable: ir.Var) -> Any:
        return self.results[self.positions[variable]]

    def array(self, buffer: ir.Buffer) -> np.ndarray:
        return self.arrays[self.results[self.positions[buffer]]]


def on_the_best_team(
    executable: Executable,
    tuning: Tuning,
    scalars: Mapping[ir.Var, int],
    arrays: Mapping[ir.Buffer, tuple[int, int]],
) -> DirectCall:
    """A direct call for each size of team, among which the clock chooses."""
    call_for = functools.cache(
        lambda plan: direct_call(executable, Layout(executable, plan), scalars, arrays)
    )

    def call(values: list[Any]) -> Any:
        plan = tuning.portion(1, False).plan
        run, start, used = call_for(plan), time.perf_counter(), time.process_time()
        finished = run(values)
        tuning.time_the_team(plan, 1, time.perf_counter() - start, time.process_time() - used)
        return finished

    return call


def direct_call(
    executable: Executable,
    layout: Layout,
    scalars: Mapping[ir.Var, int],
    arrays: Mapping[ir.Buffer, tuple[int, int]],
) -> DirectCall:
    """`scalars` has each input's position among the host's values. `arrays` has its distance too."""
    code, module, program = FunctionWriter("call", "values"), executable.module, executable.program
    state = {key: str(number) for key, number in (module.state | layout.launches).items()}
    state |= {variable: f"values[{entry}]" for variable, entry in scalars.items()}
    held, read, constant = {}, code.constant(read_pointer), code.constant
    code.add("try:", f"    finished = {constant(Finished)}()")
    for number, (buffer, (entry, distance)) in enumerate(arrays.items()):
        code.add(f"    given{number} = {read}(id(values[{entry}]) + {DATA_OFFSET}).value")
        state[buffer] = f"given{number} + {distance}" if distance else f"given{number}"
        held[f"given{number}"] = f"values[{entry}]"
    for number, (key, make) in enumerate(layout.makers):
        code.add(f"    array{number} = {constant(make)}()")
        code.add(f"    own{number} = {read}(id(array{number}) + {DATA_OFFSET}).value")
        state[key], held[f"own{number}"] = f"own{number}", f"array{number}"
    if layout.threads > 1:
        code.add(f"    {constant(thread_pool.hire)}({layout.threads - 1})")
    code.add(f"    block = {constant(layout.take)}()")
    if size := layout.scratch_bytes:
        if size <= _OWN_SCRATCH:
            code.add(f"    memory = block.scratch = block.scratch or {constant(scratch.allocate)}({size})")
        else:
            code.add(f"    memory = {constant(scratch.reserve)}({size}, finished)")
        alignment = f"({state[layout.largest]} & 16)" if layout.largest in arrays else 0
        code.add(f"    rings = memory.address + {alignment}")
        state[SCRATCH] = "rings"
    code.add("except MemoryError:", "    return None")
    if size:
        code.add(f"block.cells[{Team.SCRATCH}] = rings")
    items = ", ".join(state[key] for key in module.state)
    code.add(f"{constant(layout.pack)}(block.memory, {layout.state_at}, {items})")
    code.add(
        "try:",
        f"    flags = block.{'run_share(0)' if layout.threads == 1 else 'run_in_caller()'}",
        "except BaseException as error:",  # From a signal handler. The results still count.
        f"    if not block.cells[{Team.WRITTEN}]: raise",
        "    finished.interruption, flags = error, 0",
        f"finished.results = results = {constant(layout.unpack)}(block.memory, {layout.results_at})",
        *["finished.interruption = block.calls.finish() or finished.interruption"]
        * bool(layout.sites.in_python),
        f"{constant(layout.idle)}.append(block)",
    )
    positions = {symbol: position for position, symbol in enumerate(module.results)}
    counts = "".join(f" or results[{positions[tally]}]" for tally in program.tallies.values())
    code.add(
        f"finished.positions, finished.flags = {constant(positions)}, flags",
        f"finished.failed = failed = results[{positions[ABANDONED]}]",
        f"finished.is_plain = not (failed or flags & {sticky_flags.OF_ERRORS}{counts})",
    )
    if any(isinstance(symbol, ir.Buffer) for symbol in program.outputs):
        code.add(f"finished.arrays = {{{', '.join(f'{at}: {array}' for at, array in held.items())}}}")
    code.add("return finished")
    return code.function()
