"""A program compiled by XLA, and the runs made with it."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stencil_nb.compile.backends import Request
from stencil_nb.compile.backends.batch_size import BatchSize
from stencil_nb.compile.backends.mirrors import Mirror, Mirrors, Placement, device_shape
from stencil_nb.compile.backends.xla.passes.abort_flag import EFFORT, INTACT, ITERATION_OVERHEAD, TICKET
from stencil_nb.compile.backends.xla.passes.rounding import ZERO
from stencil_nb.compile.backends.xla.run.compiling import compile_function, placed
from stencil_nb.compile.backends.xla.run.devices import numpy_rules
from stencil_nb.compile.backends.xla.support.arrays import Tracked
from stencil_nb.compile.backends.xla.support.loops import listeners
from stencil_nb.compile.float_errors import Census, FinitenessWatch, FloatError, census_of
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.cost import block_work

_SECONDS_PER_FRESH_BYTE = 6e-10
"""On the CPU, each call maps its scratch memory anew."""
_LONGEST_SLEEP = 0.005
_tickets = itertools.count()


class Executable:
    revision = None

    def __init__(self, program: ir.Program, place: str, fast_math: bool) -> None:
        start = time.perf_counter()
        self.proceed = program.loop.proceed if program.loop else None
        self.function, self.device = placed(program, place, fast_math)
        self.compiled, is_new = compile_function(self.function, self.device)
        self.compile_seconds = (time.perf_counter() - start) * is_new
        self.kernels, self.threads = self.function.kernels, self.device.threads
        scratch = (
            self.compiled[0].memory_analysis().temp_size_in_bytes if self.device.platform == "cpu" else 0
        )
        work = block_work(program.loop.body if program.loop else ()) + ITERATION_OVERHEAD
        self.batch_size = BatchSize(work, scratch * _SECONDS_PER_FRESH_BYTE)

    def start(
        self, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> Launch:
        with numpy_rules():
            return Launch(self, scalars, arrays, mirrors)


def _copied(state: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf, state)


def _on_host(leaf: Any) -> list[Any]:
    if not isinstance(leaf, jax.Array):
        return [leaf]
    return [np.from_dlpack(shard.data) for shard in leaf.addressable_shards]


def _wait(results: Any, attentive: bool) -> None:
    """No signal handler runs while JAX waits, so a loop that polls would never hear of an interrupt."""
    start = time.perf_counter()
    while attentive and not all(leaf.is_ready() for leaf in jax.tree.leaves(results)):
        time.sleep(min((time.perf_counter() - start) / 20, _LONGEST_SLEEP))
    jax.block_until_ready(results)


class Launch:
    device_seconds = 0.0

    def __init__(
        self,
        executable: Executable,
        scalars: dict[ir.Var, Any],
        arrays: dict[ir.Buffer, Placement],
        mirrors: Mirrors,
    ) -> None:
        self._executable, self._function, self._mirrors = executable, executable.function, mirrors
        self.ended = self.abandoned = self.failed = self.stored = False
        self.interruption: BaseException | None = None
        self._ticket = next(_tickets)
        self._memories: dict[int | ir.Buffer, tuple[np.ndarray, Mirror | None]] = {}
        """The host's side of each memory: a tracked one by its identity, and any other by its buffer."""
        self._inputs = {**scalars, TICKET: self._ticket, INTACT: True, ZERO: 0.0}
        function = self._function
        needed = {*function.given, *(slot.first for slot in function.slots)}
        self._uploaded: dict[ir.Symbol, Any] = {}
        # XLA reuses the state's memory. These have to outlast that.
        kept = set(function.given)
        for number, (buffer, placement) in enumerate(arrays.items(), 1):
            mirror = mirrors.of(executable.device, buffer, placement) if buffer in needed else None
            self._memories[-number if buffer in function.tracked else buffer] = placement.members[0], mirror
            if mirror and buffer in function.tracked:
                self._uploaded[buffer] = Tracked(mirror.data, np.int64(-number))
                kept |= {buffer} if mirror.dirty else set()  # It may be dropped without being written.
            elif mirror:
                self._uploaded[buffer] = mirror.data
        self._given = tuple(map(self._initial, function.given))
        self._state: tuple[Any, ...] = ()
        for symbol in (slot.first or slot.tail for slot in function.slots):
            self._state += (_copied(self._initial(symbol)) if symbol in kept else self._initial(symbol),)
            kept |= self._uploaded.keys() & {symbol}
        self._results: dict[ir.Symbol, Any] = {}
        self._finiteness = FinitenessWatch()
        self._given_counts: dict[Hashable, Census] | None = None

    def _initial(self, symbol: ir.Symbol) -> Any:
        if symbol in self._uploaded:
            return self._uploaded[symbol]
        if isinstance(symbol, ir.Var):
            return symbol.dtype.type(self._inputs.get(symbol, 0))
        held = self._executable.device.abstract(device_shape(symbol), symbol.dtype)
        zeros = jnp.zeros(held.shape, held.dtype, device=held.sharding)
        return Tracked(zeros) if symbol in self._function.tracked else zeros

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        with numpy_rules():
            return self._advance(counters, final, request)

    def _advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        executable, function, loop = self._executable, self._function, self._function.program.loop
        if loop is None:
            self._call(executable.compiled[0])
            self.stored = not self.failed
            return int(self.stored)
        is_final = final and bool(function.shown)
        if is_final and len(counters) == 1:
            compiled, chosen = executable.compiled[1], counters
        else:
            compiled = executable.compiled[0]
            chosen = counters[: -1 if is_final else None][: executable.batch_size.iterations(function.unroll)]
        self._given = tuple(
            np.int64(counters.start) if symbol is loop.start else value
            for symbol, value in zip(function.given, self._given, strict=True)
        )
        self._state = tuple(
            np.int64(0) if slot.tail is EFFORT else value
            for slot, value in zip(function.slots, self._state, strict=True)
        )
        restore = self.checkpoint() if TICKET in function.given else None
        asked_to_stop = False

        def may_go_on() -> bool:
            nonlocal asked_to_stop
            asked_to_stop = self.interruption is not None or request() is Request.ABANDON
            return not asked_to_stop

        listeners[self._ticket], start = may_go_on, time.perf_counter()
        try:
            self._call(compiled, np.int64(chosen.start), np.int64(chosen[-1] + chosen.step))
        finally:
            del listeners[self._ticket]
        if restore and asked_to_stop:
            restore()
            self._results |= {
                s.head: value for s, value in zip(function.slots, self._state, strict=True) if s.head
            }
            self.abandoned = True
            return 0
        self.ended = (
            executable.proceed is not None and not self.scalar(executable.proceed) and not self.abandoned
        )
        self.stored = not function.shown or compiled is executable.compiled[1]
        iterations = (self.scalar(loop.counter) - counters.start) // counters.step + (not self.abandoned)
        executable.batch_size.record(iterations, time.perf_counter() - start)
        return iterations

    def _call(self, compiled: Any, *bounds: np.int64) -> None:
        function = self._function
        self._state, shown = compiled(*bounds, self._state, self._given)
        while True:
            try:
                _wait((self._state, shown), attentive=TICKET in function.given)
                break
            except jax.errors.JaxRuntimeError:
                raise
            except BaseException as error:  # From a signal handler. The running iterations still count.
                self.interruption = error
        symbols = [*(slot.tail for slot in function.slots), *function.shown]
        self._results = dict(zip(function.given, self._given, strict=True))
        self._results.update(zip(symbols, (*self._state, *shown), strict=False))
        self.failed = self.abandoned = INTACT in self._results and not self.scalar(INTACT)
        if not self.failed:
            self._publish()

    def _newest(self) -> dict[int | ir.Buffer, Any]:
        found: dict[int | ir.Buffer, Any] = {}
        for symbol, value in self._results.items():
            if isinstance(value, Tracked):
                other = found.setdefault(int(value.memory), value)
                found[int(value.memory)] = value if int(value.writes) > int(other.writes) else other
            elif isinstance(symbol, ir.Buffer) and symbol not in self._function.given:
                found[symbol] = value
        return found

    def _publish(self) -> None:
        """Point each mirror at the present value of its memory."""
        newest = self._newest()
        for key, (_, mirror) in list(self._memories.items()):
            value = newest.get(key)
            if mirror is None:
                continue
            if isinstance(value, Tracked):
                mirror.data, mirror.dirty = value.values, mirror.dirty or bool(value.writes)
            elif value is not None:
                mirror.data, mirror.dirty = value, True
            elif mirror.data is not None and mirror.data.is_deleted():
                self._mirrors.forget(mirror)

    def checkpoint(self) -> Callable[[], None]:
        with numpy_rules():
            state = jax.block_until_ready(_copied(self._state))
        ended, stored = self.ended, self.stored
        shown = {symbol: self._results[symbol] for symbol in self._function.shown if symbol in self._results}

        def restore() -> None:
            self._state, self.ended, self.stored = state, ended, stored
            self.abandoned = self.failed = False
            self._results = shown | {
                slot.tail: value for slot, value in zip(self._function.slots, state, strict=True)
            }
            self._publish()

        return restore

    def float_errors(self) -> FloatError:
        if self._given_counts is None:
            self._given_counts = self._census("given", self._given)
        shown = [self._results.get(symbol) for symbol in self._function.shown]
        return self._finiteness.errors(self._given_counts | self._census("changing", [*self._state, *shown]))

    def _census(self, group: str, values: Sequence[Any]) -> dict[Hashable, Census]:
        on_cpu = self._executable.device.platform == "cpu"  # NumPy can look in place, and compiles nothing.
        with numpy_rules():
            return {
                (group, position, number): census_of(part)
                for position, value in enumerate(values)
                for leaf in jax.tree.leaves(value)
                if leaf.dtype.kind in "fc"
                for number, part in enumerate(_on_host(leaf) if on_cpu else [leaf])
            }

    def scalar(self, variable: ir.Var) -> Any:
        return np.asarray(self._results.get(variable, self._inputs.get(variable, 0)), variable.dtype).item()

    def array(self, buffer: ir.Buffer) -> np.ndarray:
        value = self._results[buffer]
        key = int(value.memory) if isinstance(value, Tracked) else buffer
        if key not in self._memories:
            _, mirror = self._memories[key] = self._mirrors.for_result(self._executable.device, buffer)
            value = self._newest()[key]
            mirror.data, mirror.dirty = value.values if isinstance(value, Tracked) else value, True
        return self._memories[key][0]
