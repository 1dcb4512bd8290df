"""The IR as text."""

from collections.abc import Iterator
from typing import assert_never

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.names import ProvisionalNames

INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}


def signed_sum(terms: list[tuple[str, int]], offset: int) -> str:
    """`2*i - j + 1` from its terms."""
    parts = [(name if abs(c) == 1 else f"{abs(c)}*{name}", c) for name, c in terms]
    if offset or not parts:
        parts.append((str(abs(offset)), offset))
    text = "".join(f" {'-' if sign < 0 else '+'} {part}" for part, sign in parts)
    return text[3:] if text.startswith(" +") else f"-{text[3:]}"


def listing(program: ir.Program) -> str:
    printer = _Printer()
    lines = [f"input {printer.declaration(symbol)}" for symbol in program.inputs]
    lines += printer.block(program.body, "")
    lines.append(f"output {', '.join(map(printer.name, program.outputs))}".rstrip())
    return printer.names.resolve("\n".join(lines) + "\n")


class _Printer:
    def __init__(self) -> None:
        self.names = ProvisionalNames()
        self._quoted: list[str] = []

    def name(self, symbol: ir.Symbol) -> str:
        return self.names.of(symbol, symbol.name)

    def declaration(self, symbol: ir.Symbol) -> str:
        shape = str(list(symbol.shape)) if isinstance(symbol, ir.Buffer) else ""
        return f"{self.name(symbol)}: {symbol.dtype}{shape}"

    def index(self, index: ir.Index) -> str:
        return signed_sum([(self.atom(atom), c) for atom, c in index.terms], index.offset)

    def atom(self, atom: ir.Atom) -> str:
        match atom:
            case ir.Axis(number):
                return f"i{number}"
            case ir.Wrap(index, period):
                return f"wrap({self.index(index)}, {period})"
            case ir.Lookup(source):
                return self.expr(source)
            case ir.Var():
                return self.name(atom)
            case _:
                assert_never(atom)

    def expr(self, expr: ir.Expr) -> str:
        match expr:
            case ir.Const(value):
                return repr(value)
            case ir.Access(buffer, indices):
                return f"{self.name(buffer)}[{', '.join(map(self.index, indices))}]"
            case ir.Position(index):
                return f"({self.index(index)})"
            case ir.Op(name, (left, right)) if name in INFIX:
                return f"({self.expr(left)} {INFIX[name]} {self.expr(right)})"
            case ir.Op(name, args, dtype):
                return f"{dtype if name == 'cast' else name}({', '.join(map(self.expr, args))})"
            case ir.Var():
                return self.name(expr)
            case _:
                assert_never(expr)

    def block(self, block: ir.Block, indent: str) -> Iterator[str]:
        for statement in block:
            spans = (
                [statement.span] if isinstance(statement, ir.If | ir.AnyLoop) else walk.spans_of(statement)
            )
            quotes = list(dict.fromkeys(f"# line {span.line}: {span.lines()[0]}" for span in spans))
            yield from (indent + quote for quote in quotes if quotes != self._quoted)
            self._quoted = quotes or self._quoted
            yield from (indent + line for line in self.statement(statement))

    def statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Allocate(buffer):
                yield f"allocate {self.declaration(buffer)}"
            case ir.Assign(target, value, shape, _, final_only):
                when = " on the final iteration" if final_only else ""
                yield f"over {list(shape)}{when}: {self.expr(target)} = {self.expr(value)}"
            case ir.Reduce(result, op, value, shape):
                yield f"{self.expr(result)} = reduce {op} over {list(shape)}: {self.expr(value)}"
            case ir.PartialReduce(result, op, value, shape):
                yield f"{self.expr(result)} = reduce {op} over own rows of {list(shape)}: {self.expr(value)}"
            case ir.AtomicMax(target, value, shape):
                yield f"over {list(shape)}: raise {self.expr(target)} to {self.expr(value)}"
            case ir.AssignIf(target, value, shape, _, condition):
                where = self.expr(condition)
                yield f"over {list(shape)} where {where}: {self.expr(target)} = {self.expr(value)}"
            case ir.Fetch(target, value, shape):
                yield f"over {list(shape)}: {self.expr(target)} = {self.expr(value)} if owned, else 0"
            case ir.Swap() | ir.Refresh() | ir.AllReduce():
                symbols = dict.fromkeys([*walk.writes(statement), *walk.reads(statement)])
                yield f"{type(statement).__name__.lower()} {', '.join(map(self.name, symbols))}"
            case ir.Let(variable, value):
                yield f"{self.name(variable)} = {self.expr(value)}"
            case ir.Call(_, routine, arguments):
                results = ", ".join(map(self.name, walk.writes(statement)))
                yield f"{results} = call {routine.name}({', '.join(map(self.name, arguments))})"
            case ir.Alias(buffer, source):
                yield f"{self.name(buffer)} is {self.name(source)}"
            case ir.Check(condition):
                yield f"check {self.expr(condition)}"
            case ir.Communicate(buffers):
                yield f"exchange {', '.join(map(self.name, buffers))}"
            case ir.If(condition, then, otherwise):
                yield f"if {self.expr(condition)}:"
                yield from self.block(then, "    ")
                if otherwise:
                    yield "else:"
                    yield from self.block(otherwise, "    ")
            case ir.Loop() | ir.UnrolledLoop():
                yield from self.loop(statement)
            case _:
                assert_never(statement)

    def loop(self, loop: ir.AnyLoop) -> Iterator[str]:
        ahead = loop.ahead if isinstance(loop, ir.UnrolledLoop) else None
        kind = "loop" if isinstance(loop, ir.Loop) else "loop ahead" if ahead else "unrolled loop"
        kind = "vector loop" if isinstance(loop, ir.Loop) and loop.is_vectorised else kind
        end = f" to {self.expr(loop.stop)}" if loop.stop else ""
        yield f"{kind} {self.name(loop.counter)} from {self.expr(loop.start)}{end} by {loop.step}:"
        for carry in loop.carries:
            symbol, initial, following = map(self.name, (carry.symbol, carry.initial, carry.following))
            yield f"    {symbol} is {initial} at first, then {following}"
        if loop.refresh:
            yield f"    once in {loop.refresh.iterations} iterations: {next(self.statement(loop.refresh))}"
        yield from self.block(loop.body, "    ")
        if loop.proceed:
            yield f"    go on if {self.name(loop.proceed)}"
        if ahead:
            for title, block in {"before": ahead.save, "review": ahead.review, "back": ahead.restore}.items():
                yield from (f"{title}:", *self.block(block, "    ")) if block else ()
