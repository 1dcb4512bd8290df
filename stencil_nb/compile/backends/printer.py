"""What every printer needs: indented lines, the user's source as comments, and infix expressions."""

import abc
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import assert_never

from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.names import ProvisionalNames, unmarked

COMPARISON, BITWISE, SUM, PRODUCT, UNARY, ATOM = range(6)
_PRECEDENCE = {"+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "&": BITWISE, "|": BITWISE, "^": BITWISE}
_ON_BOOLEANS = {
    "&": "multiply minimum fmin logical_and",
    "|": "add maximum fmax logical_or",
    "^": "logical_xor",
}
BOOLEAN_INFIX = {name: symbol for symbol, names in _ON_BOOLEANS.items() for name in names.split()}
_LONGEST_LINE = 100
_QUOTATION = re.compile(r"\s*(?:#|//) (line \d+: .*)")
_FUNCTION = re.compile(
    r'def |extern "C"|__device__ |DEVICE |import |input |output\b|typedef |// (PTX|StableHLO) '
)

Text = tuple[str, int]
"""Source, and how tightly it binds."""


def bound(text: Text, tightest: int) -> str:
    return text[0] if text[1] >= tightest else f"({text[0]})"


def infix(symbol: str, left: Text, right: Text) -> Text:
    level = _PRECEDENCE.get(symbol, COMPARISON)
    return f"{bound(left, max(level, SUM))} {symbol} {bound(right, max(level + 1, SUM))}", level


def call(function: str, args: Iterable[Text]) -> Text:
    return f"{function}({', '.join(text for text, _ in args)})", ATOM


def as_tuple(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def printable(text: str) -> str:
    """The user's text, fit for one line of a comment."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def changes_nothing(op: ir.Op) -> bool:
    kind = op.args[-1].dtype.kind
    unchanged_kinds = {"positive": "biufc", "conjugate": "biuf", "absolute": "bu"}
    return kind in unchanged_kinds.get(op.name, "biu" if op.name in ("floor", "ceil", "trunc") else "")


class Writer(abc.ABC):
    """A function that is being written. The syntax is Python's, unless a subclass changes it."""

    comment = "#"

    def __init__(self, keywords: Iterable[str] = ()) -> None:
        self.names = ProvisionalNames(keywords, self.comment)
        """The finished text goes through `names.resolve`."""
        self.lines: list[str] = []
        self.depth = 1
        self._last_spans: list[Span] = []

    @abc.abstractmethod
    def constant(self, constant: ir.Const) -> Text: ...

    @abc.abstractmethod
    def operation(self, op: ir.Op, args: list[Text]) -> Text: ...

    def add(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def hint(self, part: ir.Expr) -> str:
        return f"{part.buffer.name}_here" if isinstance(part, ir.Access) else "term"

    def define(self, name: str, part: ir.Expr, text: str) -> None:
        self.add(f"{name} = {text}")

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
                # In C, a backslash at the end would take the next line into the comment.
                self.add(f"{self.comment} {label} {printable(text)}".rstrip("\\ "))
        self._last_spans = list(fresh.values()) or self._last_spans

    def name(self, symbol: ir.Symbol) -> str:
        return self.names.of(symbol, symbol.name)

    def expression(self, root: ir.Expr, element: Callable[[ir.Access | ir.Position], str]) -> str:
        return self.expressions([root], element)[0]

    def expressions(
        self, roots: Sequence[ir.Expr], element: Callable[[ir.Access | ir.Position], str]
    ) -> list[str]:
        """Source for each. Parts that are shared or long go to lines of their own, added here."""
        parts = walk.subexpressions(*roots)
        uses = Counter(argument for part in parts if isinstance(part, ir.Op) for argument in part.args)
        uses.update(roots)
        texts: dict[ir.Expr, Text] = {}

        def width(part: ir.Expr) -> int:
            return len(unmarked(texts[part][0]))

        def set_aside(part: ir.Expr) -> None:
            name = self.names.fresh(self.hint(part))
            self.define(name, part, texts[part][0])
            texts[part] = name, ATOM

        for part in parts:
            match part:
                case ir.Const():
                    texts[part] = self.constant(part)
                case ir.Var():
                    texts[part] = self.name(part), ATOM
                case ir.Access() | ir.Position():
                    texts[part] = element(part), ATOM
                case ir.Op(args=args):
                    if sum(map(width, args)) > _LONGEST_LINE:
                        set_aside(max(args, key=width))
                    texts[part] = self.operation(part, [texts[argument] for argument in args])
                case _:
                    assert_never(part)
            if uses[part] > 1 and isinstance(part, ir.Op | ir.Access) and not texts[part][0].isidentifier():
                set_aside(part)
        return [texts[root][0] for root in roots]


def quotations(source: str) -> list[list[str]]:
    """For each line of generated code, the quotations of the user's lines that it comes under."""
    found: list[list[str]] = []
    current: list[str] = []
    is_in_a_run = False
    for line in source.split("\n"):
        if quoted := _QUOTATION.match(line):
            current = [*current, quoted[1]] if is_in_a_run else [quoted[1]]
        elif _FUNCTION.match(line) and not is_in_a_run:
            current = []
        is_in_a_run = bool(quoted) or (is_in_a_run and line.lstrip().startswith(("#", "//")))
        found.append(current)
    return found


def quoting(comment: str, source: str) -> str:
    """All the quotations in a function, to stand above what its compiler has made of it."""
    quoted = dict.fromkeys(quote for quotes in quotations(source) for quote in quotes)
    return "".join(f"{comment} {quote}\n" for quote in quoted)
