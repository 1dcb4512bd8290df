"""One call of a NumPy function, made on JAX's arrays or tracers."""

import functools
import re
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stencil_nb.compile.backends.mirrors import Mirror, Placement
from stencil_nb.compile.backends.xla.availability import local_devices
from stencil_nb.compile.backends.xla.codegen.function import Function
from stencil_nb.compile.backends.xla.passes.abort_flag import INTACT
from stencil_nb.compile.backends.xla.passes.pipeline import xla_passes
from stencil_nb.compile.backends.xla.passes.rounding import ZERO
from stencil_nb.compile.backends.xla.passes.static_trip_counts import static_trip_counts
from stencil_nb.compile.backends.xla.patterns import FOR_TRANSFORMS
from stencil_nb.compile.backends.xla.run.compiling import load
from stencil_nb.compile.backends.xla.run.devices import numpy_rules
from stencil_nb.compile.backends.xla.support.arrays import Tracked
from stencil_nb.compile.backends.xla.support.rounding import opaque_zero, rounding
from stencil_nb.compile.capture.state.values import PYTHON_SCALARS, CompiledScalar, supported
from stencil_nb.compile.capture.whole_call import Call, capture_call
from stencil_nb.compile.errors import Decline, Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes import OPTIMISATIONS
from stencil_nb.compile.passes.pipeline import run_passes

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
            array = value.array if isinstance(value, _Argument) else value
            self._made[id(value)] = value, self._make(array, name)
        return self._made[id(value)][1]

    def _make(self, array: Any, name: str) -> Any:
        if not isinstance(array.dtype, np.dtype):
            raise Decline(f"{name} is of type {array.dtype}, which has no compiled form")
        if array.ndim or isinstance(array, np.ndarray):
            stand_in = np.empty(array.shape, supported(array.dtype))  # Its pages are never touched.
            self.originals[id(stand_in)] = array
            return stand_in
        is_weak = jax.typeof(array).weak_type
        kind = _WEAK_TYPES.get(array.dtype.kind, int) if is_weak else supported(array.dtype).type
        if not isinstance(array, jax.core.Tracer):
            return kind(array.item())
        variable = ir.Var(name, np.dtype(kind))
        self.originals[id(variable)] = array
        return CompiledScalar(variable, kind)


def call(function: types.FunctionType, args: tuple[Any, ...], keywords: dict[str, Any], span: Span) -> Any:
    local_devices("")
    args, keywords = _mapped(_as_argument, (args, keywords))
    stand_ins = _StandIns()
    with np.errstate(all="ignore"):
        captured = capture_call(function, args, keywords, stand_ins, span)
    program = run_passes(captured.program, OPTIMISATIONS)

    def count(scalars_only: ir.Program) -> dict[ir.Symbol, Any]:
        with numpy_rules(), jax.ensure_compile_time_eval():
            return _run(scalars_only, captured.scalars, {}, False)

    trip_counts = static_trip_counts(program, captured.scalars, count)
    # A transformation does some of its work after this call, under the user's own setting.
    is_traced = any(isinstance(value, jax.core.Tracer) for value in stand_ins.originals.values())
    is_narrow = is_traced and jax.dtypes.canonicalize_dtype(ir.FLOAT) != ir.FLOAT
    with numpy_rules(x64=not is_narrow):
        inputs = {symbol: _input(symbol, captured, stand_ins) for symbol in program.inputs}
        results = _checked(program, _run(program, inputs, trip_counts, is_narrow))
    return _mapped(
        lambda part: results[part] if isinstance(part, ir.Var | ir.Buffer) else part, captured.result
    )


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """As `jax.tree.map`, except that a dict keeps its order."""
    if type(tree) is dict:
        return {key: _mapped(function, item) for key, item in tree.items()}
    if type(tree) in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return getattr(tree, "_make", type(tree))(_mapped(function, item) for item in tree)
    return function(tree)


def _as_argument(value: Any) -> Any:
    return _Argument(value) if type(value) is np.ndarray or isinstance(value, jax.Array) else value


def _input(symbol: ir.Symbol, captured: Call, stand_ins: _StandIns) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(symbol.dtype)
    if isinstance(symbol, ir.Var):
        value = stand_ins.originals.get(id(symbol), captured.scalars.get(symbol))
        if symbol in captured.scalars and dtype.kind == "i":
            value = min(max(int(captured.scalars[symbol]), np.iinfo(dtype).min), np.iinfo(dtype).max)
    else:
        members, distance = captured.arrays[symbol]
        value = stand_ins.originals.get(id(members[0]))
        value = Mirror(symbol, Placement(members, distance)).contents() if value is None else value
    if isinstance(value, np.ndarray) and dtype == ir.BOOL:
        value = value.view(np.uint8)  # To NumPy any byte but zero is true. XLA knows only 0 and 1.
    # JAX may share a NumPy array's memory, and read it after this call has returned.
    return jnp.asarray(value.astype(dtype) if isinstance(value, np.ndarray | np.generic) else value, dtype)


def _narrowed(source: str) -> str:
    """For JAX's 32-bit mode. The only long integers in generated code are limits."""
    source = re.sub(r"jnp\.(float|u?int)64", r"jnp.\g<1>32", source)
    source = source.replace("jnp.complex128", "jnp.complex64")
    return re.sub(r"(?<![.\w])\d{10,}(?![.\w])", lambda number: str(min(int(number[0]), 2**31 - 1)), source)


@functools.lru_cache(maxsize=128)
def _jitted(source: str) -> Any:
    run = load(source)["run"]

    def on_hidden_inputs(given: tuple[Any, ...]) -> Any:
        """Under the user's `jit`, XLA sees which inputs are constants, and what made the others."""
        *inputs, zero = given
        rounded = rounding(zero)
        hidden = jax.tree.map(lambda leaf: rounded(leaf) if leaf.dtype.kind in "fc" else leaf, inputs)
        return run((), (*hidden, zero))

    return jax.jit(on_hidden_inputs)


def _run(
    program: ir.Program, inputs: dict[Any, Any], trip_counts: dict[ir.Var, int], is_narrow: bool
) -> dict[ir.Symbol, Any]:
    function = Function(run_passes(program, xla_passes(pure=True)), FOR_TRANSFORMS, trip_counts=trip_counts)
    inputs = {**inputs, ZERO: opaque_zero()}
    given = tuple(
        Tracked(inputs[symbol], np.int64(-number)) if symbol in function.tracked else inputs[symbol]
        for number, symbol in enumerate(function.given, 1)
    )
    _, results = _jitted(_narrowed(function.source) if is_narrow else function.source)(given)
    return dict(zip(function.shown, results, strict=True))


def _checked(program: ir.Program, results: dict[ir.Symbol, Any]) -> dict[ir.Symbol, Any]:
    """Where NumPy would raise: an error if that is known now, and else NaN."""
    intact = results.pop(INTACT, True)
    if isinstance(intact, jax.core.Tracer):
        return {
            symbol: value * jnp.where(intact, 1, jnp.nan).astype(value.dtype)
            if symbol.dtype.kind in "fc"
            else value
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
