"""The driver's inputs, and source for the single elements that the driver touches itself.

The driver reads every address, size and scalar from one table, `state`, so its text suits any size of grid.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import assert_never

from stencil_nb.compile.backends.numba.codegen.expressions import Code, code_of, operation, type_name
from stencil_nb.compile.backends.printer import Text, as_tuple
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.printing import signed_sum
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE

_HEADER = "def drive(me: Table, team: Table, thread: int64, state: Table, results: Table, shared: Table):"


class DriverCode(Code):
    def __init__(self) -> None:
        super().__init__()
        self.state: dict[Hashable, str] = {}
        """The name of each entry of the table."""
        self.constants: dict[Hashable, float] = {}
        """The value of each entry that the program itself fixes."""
        self._lanes: ir.Var | None = None
        """In a vector loop: its counter."""

    def take(self, *symbols: ir.Symbol) -> None:
        """Read these from the table."""
        self.state |= {symbol: self.name(symbol) for symbol in symbols}

    def given(self, key: Hashable, hint: str) -> str:
        """The name of an entry that the host fills in."""
        return self.state.setdefault(key, self.names.of(key, hint))

    def lift(self, key: Hashable, hint: str, value: int) -> str:
        """The name of an entry that keeps a number out of the text."""
        self.constants[key] = value
        return self.given(key, hint)

    def tuple_of(self, symbols: Iterable[ir.Symbol]) -> str:
        return as_tuple(map(self.name, symbols))

    def source(self) -> str:
        self.state.update(self.numbers.items())
        self.constants.update({number: number.value for number in self.numbers})
        layout = "".join(map(code_of, self.state))
        reading = f'    {as_tuple(self.state.values())} = read(state, 0, "{layout}")'
        return self.names.resolve("\n".join([_HEADER, reading, *self.lines, ""]))

    @contextlib.contextmanager
    def in_vectors(self, counter: ir.Var, start: ir.Expr, stop: ir.Expr) -> Iterator[None]:
        with self.under(f"for {self.name(counter)} in vectors({self.value(start)}, {self.value(stop)})"):
            self._lanes = counter
            yield
            self._lanes = None

    def operation(self, op: ir.Op, args: list[Text]) -> Text:
        return operation(op, args, self._lanes)

    def value(self, value: ir.Expr) -> str:
        return self.expression(value, self.element)

    def element(self, access: ir.Access | ir.Position) -> str:
        if isinstance(access, ir.Position):
            return f"({self._index(access.index)})"
        buffer, name = access.buffer, self.name(access.buffer)
        strides = as_tuple(
            "1" if s == 1 else self.lift((buffer, axis), f"{name}_stride", s)
            for axis, s in enumerate(buffer.strides)
        )
        indices = ", ".join(map(self._index, access.indices)) or "()"
        return f"grid({type_name(buffer.dtype)}, {name}, {strides})[{indices}]"

    def _index(self, index: ir.Index) -> str:
        terms = []
        for atom, coefficient in index.terms:
            text = self._atom(atom)
            if abs(coefficient) > 2:
                text, coefficient = f"{self.lift(object(), 'pitch', coefficient)} * {text}", 1
            terms.append((text, coefficient))
        if terms and abs(index.offset) <= MAX_DISTANCE:
            return signed_sum(terms, index.offset)
        return signed_sum([*terms, (self.lift(object(), "at", index.offset), 1)], 0)

    def _atom(self, atom: ir.Atom) -> str:
        assert not isinstance(atom, ir.Axis), "only kernels range over axes"
        match atom:
            case ir.Var():
                return self.name(atom)
            case ir.Wrap(index, period):
                return f"remainder({self._index(index)}, {self.lift(object(), 'period', period)})"
            case ir.Lookup(source, period):
                length = self.lift(object(), "length", period)
                return f"lookup(int64({self.element(source)}), {length})"
            case _:
                assert_never(atom)
