"""One call of a NumPy function, made on JAX's arrays or tracers."""

import functools
import types
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stencil_nb.compile.backends.mirrors import Mirror, Placement
from stencil_nb.compile.backends.xla.availability import first_device
from stencil_nb.compile.backends.xla.compiling import load
from stencil_nb.compile.backends.xla.devices import numpy_rules
from stencil_nb.compile.backends.xla.function import Function
from stencil_nb.compile.backends.xla.lengths import fixed_lengths
from stencil_nb.compile.backends.xla.patterns import FOR_TRANSFORMS
from stencil_nb.compile.backends.xla.stopping import INTACT
from stencil_nb.compile.backends.xla.support.arrays import Tracked
from stencil_nb.compile.capture.values import PYTHON_SCALARS, Native, supported
from stencil_nb.compile.capture.whole_call import capture_call
from stencil_nb.compile.errors import Decline, Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes import optimise

_WEAK_TYPES = {dtype.kind: kind for kind, dtype in PYTHON_SCALARS.items()}


@dataclass(eq=False)
class _Argument:
    """An array that is passed twice is two values, since a pure function has no shared memory."""

    array: Any


class _StandIns:
    """What capture sees in the place of each of JAX's values."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[object, Any]] = {}
        self.originals: dict[int, Any] = {}
        """By the `id` of a stand-in array or variable."""

    def __call__(self, value: object, name: str) -> Any:
        if not isinstance(value, jax.Array | _Argument):
            return None
        if id(value) not in self._made:
            self._made[id(value)] = (
                value,
                self._make(value.array if isinstance(value, _Argument) else value, name),
            )
        return self._made[id(value)][1]

    def _make(self, array: Any, name: str) -> Any:
        if not isinstance(array.dtype, np.dtype):
            raise Decline(f"{name} is of type {array.dtype}, which has no compiled form")
        if array.ndim or isinstance(array, np.ndarray):
            stand_in = np.empty(array.shape, supported(array.dtype))  # Its pages are never touched.
            self.originals[id(stand_in)] = array
            return stand_in
        kind = (
            _WEAK_TYPES.get(array.dtype.kind, int)
            if jax.typeof(array).weak_type
            else supported(array.dtype).type
        )
        if not isinstance(array, jax.core.Tracer):
            return kind(array.item())
        variable = ir.Var(name, np.dtype(kind))
        self.originals[id(variable)] = array
        return Native(variable, kind)


def call(function: types.FunctionType, args: tuple[Any, ...], keywords: dict[str, Any], span: Span) -> Any:
    first_device("")
    args, keywords = jax.tree.map(
        lambda leaf: _Argument(leaf) if type(leaf) is np.ndarray or isinstance(leaf, jax.Array) else leaf,
        (args, keywords),
    )
    stand_ins = _StandIns()
    with np.errstate(all="ignore"):
        captured = capture_call(function, args, keywords, stand_ins, span)
    program = optimise(captured.program)
    with numpy_rules():
        inputs: dict[ir.Symbol, Any] = {}
        for symbol in program.inputs:
            if isinstance(symbol, ir.Var):
                value = stand_ins.originals.get(id(symbol), captured.scalars.get(symbol))
            else:
                members, distance = captured.arrays[symbol]
                value = stand_ins.originals.get(id(members[0]))
                value = Mirror(symbol, Placement(members, distance)).contents() if value is None else value
            # JAX may share a NumPy array's memory, and read it after this call has returned.
            inputs[symbol] = jnp.asarray(
                value.copy() if isinstance(value, np.ndarray) else value, symbol.dtype
            )

        def count(scalars_only: ir.Program) -> dict[ir.Symbol, Any]:
            with jax.ensure_compile_time_eval():
                return _run(scalars_only, captured.scalars, {})

        results = _run(program, inputs, fixed_lengths(program, captured.scalars, count))
        results = _checked(program, results)
    return _filled(captured.result, results)


@functools.lru_cache(maxsize=128)
def _jitted(source: str) -> Any:
    return jax.jit(load(source)["run"])


def _run(program: ir.Program, inputs: dict[Any, Any], lengths: dict[ir.Var, int]) -> dict[ir.Symbol, Any]:
    function = Function(program, FOR_TRANSFORMS, lengths=lengths)
    given = tuple(
        Tracked(inputs[symbol], np.int64(-number)) if symbol in function.tracked else inputs[symbol]
        for number, symbol in enumerate(function.given, 1)
    )
    return dict(zip(function.shown, _jitted(function.source)((), given)[1], strict=True))


def _checked(program: ir.Program, results: dict[ir.Symbol, Any]) -> dict[ir.Symbol, Any]:
    """Where NumPy would raise: an error if that is known now, and else NaN."""
    intact = results.pop(INTACT, True)
    if isinstance(intact, jax.core.Tracer):
        return {
            symbol: jnp.where(intact, value, jnp.nan) if symbol.dtype.kind in "fc" else value
            for symbol, value in results.items()
            if symbol in program.outputs
        }
    if not intact:
        checks = (s for s in walk.statements(program.body) if isinstance(s, ir.Check))
        suspects = dict.fromkeys(f"line {check.span.line}: {check.reason}" for check in checks)
        raise ValueError(
            "\n  ".join(["NumPy would raise an error for these arguments, at one of:", *suspects])
        )
    return results


def _filled(result: Any, values: dict[ir.Symbol, Any]) -> Any:
    if isinstance(result, dict):
        return {key: _filled(item, values) for key, item in result.items()}
    if isinstance(result, tuple | list):
        items = [_filled(item, values) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    return values[result] if isinstance(result, ir.Var | ir.Buffer) else result
