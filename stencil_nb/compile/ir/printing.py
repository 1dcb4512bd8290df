"""The IR as text."""

from collections.abc import Iterator

from stencil_nb.compile.ir import nodes as ir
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
        return self.name(atom)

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
        return self.name(expr)

    def block(self, block: ir.Block, indent: str) -> Iterator[str]:
        for statement in block:
            spans = getattr(
                statement, "spans", [statement.span] if isinstance(statement, ir.If | ir.Loop) else []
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
            case ir.Let(variable, value):
                yield f"{self.name(variable)} = {self.expr(value)}"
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
            case ir.Loop(counter, start, stop, step, carries, body, proceed):
                end = f" to {self.expr(stop)}" if stop else ""
                yield f"loop {self.name(counter)} from {self.expr(start)}{end} by {step}:"
                for carry in carries:
                    symbol, initial, following = map(
                        self.name, (carry.symbol, carry.initial, carry.following)
                    )
                    yield f"    {symbol} is {initial} at first, then {following}"
                if refresh := statement.refresh:
                    yield f"    once in {refresh.iterations} iterations: {next(self.statement(refresh))}"
                yield from self.block(body, "    ")
                if proceed:
                    yield f"    go on if {self.name(proceed)}"
