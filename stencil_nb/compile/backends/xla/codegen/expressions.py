"""JAX source for elementwise expressions."""

import numpy as np

from stencil_nb.compile.backends.mirrors import device_shape
from stencil_nb.compile.backends.printer import (
    ATOM,
    BOOLEAN_INFIX,
    UNARY,
    Text,
    Writer,
    bound,
    call,
    changes_nothing,
    infix,
)
from stencil_nb.compile.backends.xla.passes.rounding import ZERO, has_exact_reciprocal, must_be_hidden
from stencil_nb.compile.backends.xla.patterns import Patterns
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.printing import INFIX

SUPPORT = {
    "arithmetic": "cosh floor_divide fmod power remainder sign sinh truncate",
    "arrays": "Tracked choose embed fill gather iota lookup newest overlay roll scatter update window",
    "calls": "fourier on_host solve",
    "gradients": "droppable fixed_loop forward_only",
    "loops": "for_loop host_allows while_loop",
    "rounding": "divide rounding",
}
"""The functions that generated code may call, by their modules in `support`."""
_ALWAYS_OURS = ("cosh", "floor_divide", "fmod", "host_allows", "remainder", "sign", "sinh")


def type_name(dtype: np.dtype) -> str:
    return f"jnp.{dtype.name}"


class Code(Writer):
    def __init__(self, tracked: set[ir.Buffer], patterns: Patterns, fast_math: bool) -> None:
        super().__init__()
        self.tracked, self.patterns, self._is_exact = set(tracked), patterns, not fast_math
        self.droppable: set[ir.Op] = set()
        """The operations whose gradient has to be guarded: see `passes/safe_select.py`."""

    def take_arguments(self, given: list[ir.Symbol]) -> list[ir.Symbol]:
        """Unpack `given`, with what exact arithmetic needs after it. Returns them all."""
        given = [*given, *[ZERO] * self._is_exact]
        if given:
            self.add(f"{', '.join(map(self.name, given))}{',' * (len(given) == 1)} = given")
        if self._is_exact:
            self.add(f"rounded = rounding({self.name(ZERO)})")
        return given

    def shape(self, buffer: ir.Buffer) -> ir.Shape:
        """The shape of the JAX array that stands for a buffer."""
        return device_shape(buffer)

    def values(self, buffer: ir.Buffer) -> str:
        return self.name(buffer) + "[...]" * (buffer in self.tracked)

    def constant(self, constant: ir.Const) -> Text:
        text = f"{type_name(constant.dtype)}({_literal(constant)[0]})", ATOM
        return call("rounded", [text]) if self._is_exact and constant.dtype.kind in "fc" else text

    def operation(self, op: ir.Op, args: list[Text]) -> Text:
        is_droppable = op in self.droppable
        text = self._guarded(op, args) if is_droppable else self._plain(op, args)
        return call("rounded", [text]) if self._is_exact and (is_droppable or must_be_hidden(op)) else text

    def _guarded(self, op: ir.Op, args: list[Text]) -> Text:
        if op.name == "absolute" and op.args[0].dtype.kind == "c":  # A modulus has a slope for each part.
            parts = tuple(ir.Op(name, op.args, op.dtype) for name in ("real", "imag"))
            op, args = ir.Op("hypot", parts, op.dtype), [self._plain(part, args) for part in parts]
        parameters = "xy"[: len(args)]
        body, _ = self._plain(op, [(parameter, ATOM) for parameter in parameters])
        return call("droppable", [(f"lambda {', '.join(parameters)}: {body}", ATOM), *args])

    def _plain(self, op: ir.Op, args: list[Text]) -> Text:
        name, last = op.name, op.args[-1].dtype
        if changes_nothing(op):
            return args[0]
        if name == "cast":
            return _cast(args[0], last, op.dtype)
        if last.kind == "b" and name in BOOLEAN_INFIX:
            return infix(BOOLEAN_INFIX[name], *args)
        if name == "negative":
            return f"-{bound(args[0], ATOM)}", UNARY
        if name == "exp2":  # JAX's is not exact even at whole numbers.
            return call("jnp.power", [("2.0", ATOM), *args])
        if name == "complex":
            return call("lax.complex", args)
        if name in _ALWAYS_OURS or (name == "power" and last.kind in "iu"):
            return call(name, args)
        if name == "divide" and self._is_exact and not has_exact_reciprocal(op.args[1]):
            return call(name, args)
        if name not in INFIX:
            return call(f"jnp.{name}", args)
        if self._is_exact and last.kind == "f" and name in ("add", "subtract"):
            return infix(INFIX[name], *args)  # XLA would gather the constants of a sum, and drop a zero.
        # A bare number takes the type of the other operand.
        for position, argument in enumerate(op.args):
            if isinstance(argument, ir.Const) and last.kind in "if" and op.args[0].dtype == last:
                args[position] = _literal(argument)
                break
        return infix(INFIX[name], *args)


def _literal(constant: ir.Const) -> Text:
    text = repr(constant.value).replace("inf", "jnp.inf").replace("nan", "jnp.nan")
    return text, UNARY if text.startswith("-") else ATOM


def _cast(value: Text, old: np.dtype, new: np.dtype) -> Text:
    if new == ir.BOOL:
        return infix("!=", value, ("0", ATOM))
    if old.kind == "f" and new.kind in "iu":
        return call("truncate", [value, (type_name(new), ATOM)])
    return call(type_name(new), [value])
