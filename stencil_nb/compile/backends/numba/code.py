"""Python source for scalar expressions, shared by the kernels and the driver."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from stencil_nb.compile.backends.numba.support import NAMES
from stencil_nb.compile.backends.numba.support.arithmetic import ON_FLOATS, ON_INTEGERS
from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.names import Names
from stencil_nb.compile.ir.printing import INFIX

_COMPARISON, _BITWISE, _SUM, _PRODUCT, _UNARY, _ATOM = range(6)
_PRECEDENCE = {
    "+": _SUM,
    "-": _SUM,
    "*": _PRODUCT,
    "/": _PRODUCT,
    "&": _BITWISE,
    "|": _BITWISE,
    "^": _BITWISE,
}
_ON_BOOLEANS = {
    "&": "multiply minimum fmin logical_and",
    "|": "add maximum fmax logical_or",
    "^": "logical_xor",
}
_BOOLEAN_INFIX = {name: symbol for symbol, names in _ON_BOOLEANS.items() for name in names.split()}
_UNCHANGED = {"positive", "conjugate"}
_UNCHANGED_UNLESS_FLOAT = {"floor", "ceil", "trunc"}
_LONGEST_LINE = 100

Text = tuple[str, int]
"""Source, and how tightly it binds."""


def type_name(dtype: np.dtype) -> str:
    return "boolean" if dtype == ir.BOOL else dtype.name


def struct_code(dtype: np.dtype) -> str:
    return (
        dtype.char
        if dtype.kind in "bfc"
        else {"i": "bhiq", "u": "BHIQ"}[dtype.kind][dtype.itemsize.bit_length() - 1]
    )


def as_tuple(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


class Code:
    """A function that is being written."""

    def __init__(self, reserved: str) -> None:
        self.names = Names([*NAMES, "range", "min", "complex", *reserved.split()])
        self.lines: list[str] = []
        self.depth = 1
        self._last_spans: list[Span] = []

    def add(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    @contextlib.contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.add(f"{header}:")
        self.depth += 1
        yield
        self.depth -= 1

    def quote(self, spans: Iterable[Span]) -> None:
        """The user's lines as comments, unless they stand just above."""
        fresh = {(span.filename, span.line): span for span in spans if span not in self._last_spans}
        for span in fresh.values():
            for number, text in enumerate(span.lines()):
                label = f"line {span.line}:" if number == 0 else " " * len(f"line {span.line}:")
                self.add(f"# {label} {''.join(c if c.isprintable() else ' ' for c in text)}".rstrip())
        self._last_spans = list(fresh.values()) or self._last_spans

    def name(self, symbol: ir.Symbol) -> str:
        return self.names.of(symbol, symbol.name)

    def expression(self, root: ir.Expr, element: Callable[[ir.Access | ir.Position], str]) -> str:
        """Source for an expression. Parts that are shared or long go to lines of their own, added here."""
        parts = walk.subexpressions(root)
        uses = Counter(argument for part in parts if isinstance(part, ir.Op) for argument in part.args)
        texts: dict[ir.Expr, Text] = {}

        def set_aside(part: ir.Expr) -> None:
            name = self.names.fresh(f"{part.buffer.name}_here" if isinstance(part, ir.Access) else "term")
            self.add(f"{name} = {texts[part][0]}")
            texts[part] = name, _ATOM

        for part in parts:
            match part:
                case ir.Const():
                    texts[part] = _constant(part)
                case ir.Var():
                    texts[part] = self.name(part), _ATOM
                case ir.Access() | ir.Position():
                    texts[part] = element(part), _ATOM
                case ir.Op(args=args):
                    if sum(len(texts[argument][0]) for argument in args) > _LONGEST_LINE:
                        set_aside(max(args, key=lambda argument: len(texts[argument][0])))
                    texts[part] = operation(part, [texts[argument] for argument in args])
            if uses[part] > 1 and isinstance(part, ir.Op | ir.Access):
                set_aside(part)
        return texts[root][0]


def _constant(constant: ir.Const) -> Text:
    text = repr(constant.value)
    if constant.dtype in (ir.BOOL, ir.INT, ir.FLOAT):
        return text, _UNARY if text.startswith("-") else _ATOM
    return f"{type_name(constant.dtype)}({text})", _ATOM


def _bound(text: Text, tightest: int) -> str:
    return text[0] if text[1] >= tightest else f"({text[0]})"


def _infix(symbol: str, left: Text, right: Text) -> Text:
    level = _PRECEDENCE.get(symbol, _COMPARISON)
    return f"{_bound(left, max(level, _SUM))} {symbol} {_bound(right, max(level + 1, _SUM))}", level


def operation(op: ir.Op, args: list[Text]) -> Text:
    """Numba promotes as NumPy does not, so each form is chosen to have exactly `op.dtype`."""
    name, kind = op.name, op.args[-1].dtype.kind
    if name in ("real", "imag"):
        return f"{_bound(args[0], _ATOM)}.{name}", _ATOM
    if name == "complex":
        return f"{type_name(op.dtype)}(complex({args[0][0]}, {args[1][0]}))", _ATOM
    if kind == "c" and name in ("add", "subtract", "multiply"):
        return _infix(INFIX[name], *args)
    if kind == "c" and name not in ("cast", "where", "positive"):
        return f"np.{name}({', '.join(text for text, _ in args)})", _ATOM
    if name == "cast":
        if op.dtype == ir.BOOL:
            return _infix("!=", args[0], _constant(ir.Const(0.0 if kind == "f" else 0, op.args[0].dtype)))
        if kind == "f" and op.dtype.kind in "iu":
            return f"truncate({args[0][0]}, {type_name(op.dtype)})", _ATOM
        return f"{type_name(op.dtype)}({args[0][0]})", _ATOM
    if (
        name in _UNCHANGED
        or (kind != "f" and name in _UNCHANGED_UNLESS_FLOAT)
        or (kind == "b" and name == "absolute")
    ):
        return args[0]
    if kind == "b" and name in _BOOLEAN_INFIX:
        return _infix(_BOOLEAN_INFIX[name], *args)
    if kind == "b" and name in ("invert", "logical_not"):
        return f"(not {args[0][0]})", _ATOM
    if name in INFIX and (kind == "f" or op.dtype == ir.BOOL):
        return _infix(INFIX[name], *args)
    if kind == "f" and name == "negative":
        return f"-{_bound(args[0], _ATOM)}", _UNARY
    if kind in "iu" and name in ("fmax", "fmin"):
        name = "maximum" if name == "fmax" else "minimum"
    is_ours = name == "where" or name in (ON_FLOATS if kind == "f" else ON_INTEGERS)
    return f"{'' if is_ours else 'np.'}{name}({', '.join(text for text, _ in args)})", _ATOM
