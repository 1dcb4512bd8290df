"""CUDA C for expressions and indices, shared by the kernels and the control function."""

import contextlib
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import assert_never

import numpy as np

from stencil_nb.compile.backends.printer import (
    ATOM,
    BITWISE,
    BOOLEAN_INFIX,
    UNARY,
    Text,
    Writer,
    bound,
    call,
    changes_nothing,
    infix,
)
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.names import unmarked
from stencil_nb.compile.ir.overlap import reach
from stencil_nb.compile.ir.printing import INFIX, signed_sum
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE

_TYPES = {
    "b": {1: "bool"},
    "i": {1: "signed char", 2: "short", 4: "int", 8: "long long"},
    "u": {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"},
    "f": {4: "float", 8: "double"},
    "c": {8: "np::Complex<float>", 16: "np::Complex<double>"},
}
# C's library makes macros of NumPy's names for these.
_RENAMED = {"isnan": "is_nan", "isinf": "is_inf", "isfinite": "is_finite", "signbit": "sign_bit"}
_KEYWORDS = """
    alignas alignof and_eq asm auto bitand bitor bool case catch char char16_t char32_t char8_t co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit decltype default defined
    delete do double dynamic_cast enum explicit export extern false float friend goto inline int long mutable
    namespace new noexcept not_eq nullptr operator or_eq private protected public register reinterpret_cast
    requires restrict short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true typedef typeid typename typeof union unsigned using virtual void volatile wchar_t
    xor xor_eq blockDim blockIdx gridDim threadIdx warpSize FOR_CELLS DEVICE
"""
KEYWORDS = _KEYWORDS.split()
"""Those of C++ and CUDA that Python lacks, and our own macros."""


def type_name(dtype: np.dtype) -> str:
    return _TYPES[dtype.kind][dtype.itemsize]


class Code(Writer):
    """One function. No size of the grid is in its text: each is lifted into a parameter."""

    comment = "//"

    def __init__(self) -> None:
        super().__init__(KEYWORDS)
        self.parameters: dict[Hashable, tuple[str, str]] = {}
        """The type and the name of each."""
        self.sizes: dict[Hashable, int] = {}
        """The value of each parameter that the program itself fixes."""

    def name(self, symbol: ir.Symbol) -> str:
        return self.names.of(symbol, ascii_name(symbol.name))

    def array(self, buffer: ir.Buffer) -> str:
        return self.name(buffer)

    def define(self, name: str, part: ir.Expr, text: str) -> None:
        self.add(f"const {type_name(part.dtype)} {name} = {text};")

    def hint(self, part: ir.Expr) -> str:
        return ascii_name(super().hint(part))

    @contextlib.contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.add(f"{header} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.add("}")

    def parameter(self, key: Hashable, hint: str, kind: str = "Index") -> str:
        if key not in self.parameters:
            self.parameters[key] = kind, self.names.fresh(ascii_name(hint))
        return self.parameters[key][1]

    def lift(self, key: Hashable, hint: str, value: int, kind: str = "Index") -> str:
        self.sizes[key] = value
        return self.parameter(key, hint, kind)

    def source(self, name: str, bounds: int | str, first_parameters: Sequence[str]) -> str:
        lines = [f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(', "   "]
        for formal in (*first_parameters, *(" ".join(pair) for pair in self.parameters.values())):
            lines += ["   "] * (len(unmarked(lines[-1] + formal)) > 100)
            lines[-1] += f" {formal},"
        return self.names.resolve("\n".join([*lines[:-1], f"{lines[-1][:-1]})", "{", *self.lines, "}", ""]))

    def function(self, head: str, first_lines: Sequence[str] = ()) -> str:
        """As a function of the device's, which is no kernel."""
        return self.names.resolve("\n".join([head, "{", *first_lines, *self.lines, "}", ""]))

    def constant(self, constant: ir.Const) -> Text:
        value, dtype = constant.value, constant.dtype
        if dtype.kind == "c":
            return f"{type_name(dtype)}{{{float(value)!r}, 0}}", ATOM
        if dtype.kind == "b":
            return str(bool(value)).lower(), ATOM
        if dtype.kind != "f":
            if abs(value) >= 2**63:
                return _converted((f"{int(value) % 2**64}ULL", UNARY), dtype)
            return (f"{value}LL", UNARY) if dtype == ir.INT else _converted((f"{value}LL", UNARY), dtype)
        if math.isfinite(value):
            return repr(float(value)) + "f" * (dtype.itemsize == 4), UNARY
        factor = "0 * " if math.isnan(value) else "-" * (value < 0)
        return _converted((f"{factor}np::infinity()", BITWISE), dtype)

    def operation(self, op: ir.Op, args: list[Text]) -> Text:
        """C promotes as NumPy does not, so each form is chosen to have exactly `op.dtype`."""
        name, kind = op.name, op.args[-1].dtype.kind
        if changes_nothing(op):
            return args[0]
        if name in ("real", "imag"):
            return f"{bound(args[0], ATOM)}.{name}", ATOM
        if name == "complex":
            real, imaginary = (_converted(part, np.finfo(op.dtype).dtype)[0] for part in args)
            return f"{type_name(op.dtype)}{{{real}, {imaginary}}}", ATOM
        if name == "cast":
            return _cast(args[0], op.args[0].dtype, op.dtype)
        if kind == "b" and name in ("invert", "logical_not"):
            return f"!{bound(args[0], ATOM)}", UNARY
        if kind in "fc" and name == "negative":
            return f"-{bound(args[0], ATOM)}", UNARY
        symbol = BOOLEAN_INFIX[name] if kind == "b" and name in BOOLEAN_INFIX else INFIX.get(name)
        if symbol in ("&", "|", "^"):
            return _converted(infix(symbol, *args), op.dtype)
        if symbol and (kind in "fc" or op.dtype == ir.BOOL):
            return infix(symbol, *args)
        return call(f"np::{_RENAMED.get(name, name)}", args)


def ascii_name(name: str) -> str:
    return re.sub(
        r"[^A-Za-z0-9]+",
        lambda found: "_" if found[0].isascii() else f"u{ord(found[0][0]):x}",
        unmarked(name),
    )


def _converted(value: Text, dtype: np.dtype) -> Text:
    name = type_name(dtype)
    return (f"({name}){bound(value, UNARY)}", UNARY) if " " in name else call(name, [value])


def _cast(value: Text, old: np.dtype, new: np.dtype) -> Text:
    if old.kind == "c" and new.kind == "b":
        return infix("!=", value, (f"{type_name(old)}{{0, 0}}", ATOM))
    if old.kind == "c" and new.kind != "c":
        return _cast((f"{bound(value, ATOM)}.real", ATOM), np.finfo(old).dtype, new)
    if new.kind == "c" and old.kind != "c":
        return f"{type_name(new)}{{{_converted(value, np.finfo(new).dtype)[0]}, 0}}", ATOM
    if old.kind == "f" and new.kind in "iu":
        return call(f"np::truncate<{type_name(new)}>", [value])
    return _converted(value, new)


class Indices:
    """Source for the indices of a statement over a box, whose axis `k` is `axes[k] - shift[k]`."""

    def __init__(self, code: Code, axes: Sequence[str], shift: ir.Shape, shape: ir.Shape) -> None:
        self._code, self._axes, self._shift, self._shape = code, axes, shift, shape

    def element(self, access: ir.Access) -> str:
        return f"{self._code.array(access.buffer)}({', '.join(self.of(access))})"

    def of(self, access: ir.Access) -> list[str]:
        return [self._sum(index, (access.buffer, axis)) for axis, index in enumerate(access.indices)]

    def position(self, position: ir.Position) -> str:
        return f"({self._sum(position.index, position, wide=True)})"

    def _sum(self, index: ir.Index, key: Hashable, wide: bool = False, lifted: bool = False) -> str:
        """A `wide` sum is not an index into an array, and so may need 64 bits."""
        code, kind, offset = self._code, "long long" if wide else "Index", index.offset
        terms = []
        for atom, coefficient in index.terms:
            text = self._atom(atom)
            is_small = abs(coefficient) <= MAX_DISTANCE
            if isinstance(atom, ir.Axis):
                offset -= coefficient * self._shift[atom.number]
            text = f"(long long){text}" if wide and is_small and not isinstance(atom, ir.Var) else text
            pitch = "" if is_small else code.lift((key, atom, coefficient, kind), "pitch", coefficient, kind)
            terms.append((text, coefficient) if is_small else (f"{pitch} * {text}", 1))
        if abs(offset) > (MAX_DISTANCE if terms else 2) or lifted or (wide and not terms):
            return signed_sum([*terms, (code.lift((key, offset, kind), "at", offset, kind), 1)], 0)
        return signed_sum(terms, offset)

    def _atom(self, atom: ir.Atom) -> str:
        code = self._code
        match atom:
            case ir.Axis(number):
                return self._axes[number]
            case ir.Wrap(index, period):
                index = ir.Index(index.offset % period, index.terms)
                length = code.lift(atom, "period", period)
                values = reach(index, self._shape)
                if values and values[0] >= 0 and values[-1] < 2 * period:
                    return f"grid::wrap({self._sum(index, atom, lifted=True)}, {length})"
                return f"np::remainder<long long>({self._sum(index, atom, wide=True)}, {length})"
            case ir.Lookup(source, period):
                return f"grid::lookup({self.element(source)}, {code.lift(atom, 'length', period)})"
            case ir.Var():
                return code.name(atom)
            case _:
                assert_never(atom)
