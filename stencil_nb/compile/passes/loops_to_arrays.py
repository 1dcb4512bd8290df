"""Loop distribution and scalar expansion: turn an index loop into array statements, as slices are.

    for i in range(1, 8):                   t = u[:-1]
        t = u[i - 1]               ->       v[1:] = where(t > 0, t, v[1:])
        if t > 0: v[i] = t                  i = 7

Each statement runs for all iterations before the next one starts (distribution), and the counter becomes its
first axis. A scalar that differs between iterations becomes an array (expansion), which forward substitution
usually removes again. A branch becomes `where` (if-conversion). The code calls all this *widening*.

Loops are taken from the inside out. An inner loop whose iterations depend on each other stays a loop, now
over whole rows: a tridiagonal solve runs across all its columns at once. A loop also stays if widening would
pass the bound on work or on memory in `ir/growth.py`.

Needs: nothing. It takes only loops with a fixed `extent`, no carries and no early exit.
Right because `ir/dependence.py` has shown that any two accesses to one element keep their order. What is
computed for an iteration that a branch rules out cannot raise, and is never stored over the user's values.
"""

from collections import Counter
from dataclasses import replace
from typing import assert_never

from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import growth, walk
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.dependence import iterations_are_independent
from stencil_nb.compile.ir.overlap import reach, reach_from_zero
from stencil_nb.compile.ir.predication import harmless
from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.passes.inline_temporaries import inline_temporaries
from stencil_nb.compile.passes.rename_temporaries import rename_temporaries
from stencil_nb.compile.passes.self_overlap import separate_self_overlap
from stencil_nb.system.pacing import give_way


class _Serial(Exception):
    """The loop has to stay as it is."""


def loops_to_arrays(program: ir.Program) -> ir.Program:
    everywhere = walk.readers(program.body) + Counter(program.outputs)

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            give_way()
            visited = walk.map_inner(statement, visit)
            if isinstance(visited, ir.Loop):
                inside = walk.readers((statement,))
                read_outside = {s for s in walk.written((visited,)) if everywhere[s] > inside[s]}
                result += _distributed(visited, read_outside)
            else:
                result.append(visited)
        return tuple(result)

    return replace(program, body=visit(program.body))


def _distributed(loop: ir.Loop, read_outside: set[ir.Symbol]) -> ir.Block:
    """The array statements for a loop, or the loop itself where it has to keep its order."""
    if not loop.extent or loop.proceed or loop.carries:
        return (loop,)
    if any(isinstance(s, ir.Loop) and s.is_one_call and s.carries for s in loop.body):
        return (loop,)  # A scan along each row. Down the columns, it would miss the cache at every element.
    if growth.most_work(loop.body) > growth.SLACK * growth.least_work(loop.body):
        return (loop,)
    try:
        wide = _Widening(loop, loop.extent, read_outside).result()
    except _Serial:
        return (loop,)
    source = growth.footprint(loop)
    fits = growth.fits_in(wide, source) or growth.fits_in(_as_stored(wide, read_outside), source)
    return wide if fits else (loop,)


def _as_stored(block: ir.Block, outputs: set[ir.Symbol]) -> ir.Block:
    """With the temporaries that the later passes will leave."""
    program = eliminate_dead_code(ir.Program((), block, tuple(outputs)))
    program = eliminate_dead_code(rename_temporaries(program))
    return separate_self_overlap(eliminate_dead_code(inline_temporaries(program))).body


def _always_set(block: ir.Block) -> set[ir.Symbol]:
    """The symbols that are set on every path through a block."""
    found: set[ir.Symbol] = set()
    for statement in block:
        inner = [_always_set(each) for each in walk.blocks(statement)]
        found |= set.intersection(*inner) if inner else set()
        found.update(() if isinstance(statement, ir.Assign) else walk.writes(statement))
    return found


def _number(value: int) -> ir.Expr:
    """A number that depends on the grid's size. As a `Const`, it would be written into the generated code."""
    return ir.Position(ir.Index(value))


def _negated(condition: ir.Expr) -> ir.Expr:
    return ir.Op("logical_not", (condition,), ir.BOOL)


class _Widening:
    """Rewrites one loop. A symbol that the body sets is *private*: it gets a wide buffer, a row an iteration.

    Raises `_Serial` on meeting anything that it cannot widen.
    """

    def __init__(self, loop: ir.Loop, extent: range, read_outside: set[ir.Symbol]) -> None:
        self._loop, self._extent = loop, extent
        self._changing = walk.written((loop,))
        inner = list(walk.statements(loop.body))
        self._private = {s for each in inner if not walk.target_of(each) for s in walk.writes(each)}
        self._wanted_after = self._private & read_outside
        is_always_set = self._wanted_after <= _always_set(loop.body)
        if not (is_always_set and iterations_are_independent(loop, self._private)):
            raise _Serial
        self._has_checks = walk.has_checks(loop.body)
        self._wide: dict[ir.Symbol, ir.Buffer] = {}
        self._out: list[ir.Statement] = []
        self._checks: list[ir.Check] = []
        self._spans: tuple[Span, ...] = (loop.span,)
        self._guard: ir.Expr | None = None
        """Which iterations the statement at hand applies to."""
        self._branch: ir.Block = ()
        stores = [t for t in map(walk.target_of, inner) if t and t.buffer not in self._private]
        along_rows = any(
            abs(stride) == 1 and loop.counter in index.atoms()
            for target in stores
            for index, stride in zip(target.indices, target.buffer.strides, strict=True)
        )
        self._new_axis_is_inner = along_rows or any(isinstance(each, ir.Loop) for each in inner)

    def result(self) -> ir.Block:
        last = ir.Let(self._loop.counter, _number(self._extent[-1]))
        body = self._block(self._loop.body)
        copies: list[ir.Statement] = []
        for buffer in self._wanted_after:
            if isinstance(buffer, ir.Buffer):
                if buffer in walk.moved_symbols((self._loop,)) or ir.Allocate(buffer) not in self._loop.body:
                    raise _Serial
                axes = ir.identity(len(buffer.shape))
                source = ir.Access(self._wide[buffer], (ir.Index(len(self._extent) - 1), *axes))
                copies += (
                    ir.Allocate(buffer),
                    ir.Assign(ir.Access(buffer, axes), source, buffer.shape, self._spans),
                )
        return last, *body, *copies

    def _block(self, block: ir.Block) -> ir.Block:
        """Checks go last, so that they split no kernel. Every index is made safe whatever they find."""
        outer, self._out, self._checks = (self._out, self._checks), [], []
        for statement in block:
            self._statement(statement)
        result = (*self._out, *self._checks)
        self._out, self._checks = outer
        return result

    def _statement(self, statement: ir.Statement) -> None:
        count, guard = len(self._extent), self._guard
        self._spans = walk.spans_of(statement) or self._spans
        match statement:
            case ir.Let(variable, value) if variable not in walk.symbols(value):
                self._let(variable, value)
            case ir.Allocate(buffer):
                self._out.append(ir.Allocate(self._widen(buffer)))
            case ir.Assign(target, value, shape):
                wide_target, wide_value = self._access(target, shape, stores=True), self._value(value, shape)
                wide_value = wide_value if guard is None else harmless(wide_value, guard)
                if guard is not None and ir.Allocate(target.buffer) not in self._branch:
                    wide_value = ir.Op("where", (guard, wide_value, wide_target), value.dtype)
                self._out.append(ir.Assign(wide_target, wide_value, (count, *shape), self._spans))
            case ir.Reduce(result, op, value, shape, spans, kept):
                wide_value = self._value(value, shape)
                if isinstance(result, ir.Var):
                    self._out.append(ir.Allocate(self._widen(result)))
                totals = self._value(result, shape)
                assert isinstance(totals, ir.Access)
                self._out.append(ir.Reduce(totals, op, wide_value, (count, *shape), spans, kept + 1))
                self._keep_last(result)
            case ir.Check(condition):
                passes = self._value(condition, ())
                passes = passes if guard is None else ir.Op("bitwise_or", (_negated(guard), passes), ir.BOOL)
                verdict = ir.Var("checked", ir.BOOL)
                self._out.append(ir.Reduce(verdict, "bitwise_and", passes, (count,), (statement.span,)))
                self._checks.append(replace(statement, condition=verdict))
            case ir.If(condition, then, otherwise):
                taken = self._stored("taken", self._value(condition, ()), stands_for=ir.UNNAMED)
                outer = self._branch
                for side, test in ((then, taken), (otherwise, _negated(taken))):
                    self._guard = test if guard is None else ir.Op("bitwise_and", (guard, test), ir.BOOL)
                    self._branch = side
                    for inner in side:
                        self._statement(inner)
                self._guard, self._branch = guard, outer
            case ir.Loop() if guard is None:
                self._sweep(statement)
            case ir.Let() | ir.Loop() | ir.Alias():
                raise _Serial  # A running count, a loop under a branch, or a name that moves.
            case ir.Call():
                raise _Serial
            case ir.TargetSpecific():
                raise ir.Unexpected(statement)
            case _:
                assert_never(statement)

    def _widen(self, symbol: ir.Symbol) -> ir.Buffer:
        shape, strides = (symbol.shape, symbol.strides) if isinstance(symbol, ir.Buffer) else ((), ())
        order = sorted(range(1, len(shape) + 1), key=lambda axis: -strides[axis - 1])
        shape = (len(self._extent), *shape)
        strides = ir.dense_strides(shape, [*order, 0] if self._new_axis_is_inner else [0, *order])
        stands_for = symbol.stands_for if isinstance(symbol, ir.Buffer) else ""
        self._wide[symbol] = ir.Buffer(symbol.name, symbol.dtype, shape, strides, stands_for=stands_for)
        return self._wide[symbol]

    def _stored(self, name: str, value: ir.Expr, shape: ir.Shape = (), stands_for: str = "") -> ir.Access:
        buffer = self._widen(ir.dense_buffer(name, value.dtype, shape, stands_for))
        target = ir.Access(buffer, ir.identity(len(buffer.shape)))
        self._out += ir.Allocate(buffer), ir.Assign(target, value, buffer.shape, self._spans)
        return target

    def _varies(self, value: ir.Expr | None) -> bool:
        return value is not None and any(
            s is self._loop.counter or s in self._wide or (isinstance(s, ir.Buffer) and s in self._changing)
            for s in walk.symbols(value)
        )

    def _let(self, variable: ir.Var, value: ir.Expr) -> None:
        if self._guard is None and not self._varies(value) and variable not in self._wide:
            self._out.append(ir.Let(variable, self._value(value, ()), self._spans))
            return
        wide = self._value(value, ())
        wide = wide if self._guard is None else harmless(wide, self._guard)
        if self._guard is not None and variable in self._wide:
            wide = ir.Op("where", (self._guard, wide, self._value(variable, ())), variable.dtype)
        self._wide[variable] = self._stored(variable.name, wide).buffer
        self._keep_last(variable)

    def _keep_last(self, variable: ir.Var | ir.Access) -> None:
        """A live-out scalar ends with the value of the last iteration."""
        if isinstance(variable, ir.Var) and variable in self._wanted_after:
            last = ir.Access(self._wide[variable], (ir.Index(len(self._extent) - 1),))
            self._out.append(ir.Let(variable, last, self._spans))

    def _sweep(self, loop: ir.Loop) -> None:
        """Keep an inner loop, with a widened body. A carried scalar becomes a carried array."""
        heads = []
        for carry in loop.carries:
            if carry.symbol in self._wanted_after or (
                isinstance(carry.initial, ir.Buffer) and carry.initial not in self._wide
            ):
                raise _Serial
            heads.append((self._handed_on(carry.initial), self._widen(carry.symbol)))
        body = self._block(loop.body)
        outer, self._out = self._out, []
        carries = tuple(
            ir.Carry(head, initial, self._handed_on(carry.following))
            for carry, (initial, head) in zip(loop.carries, heads, strict=True)
        )
        body, self._out = (*body, *self._out), outer
        if any(map(self._varies, (loop.start, loop.stop, loop.proceed))):
            raise _Serial
        self._out.append(replace(loop, carries=carries, body=body))

    def _handed_on(self, symbol: ir.Symbol) -> ir.Buffer:
        """A carried scalar gets a buffer that nothing else names."""
        if isinstance(symbol, ir.Var):
            return self._stored(symbol.name, self._value(symbol, ())).buffer
        if symbol not in self._wide:
            raise _Serial
        return self._wide[symbol]

    def _value(self, value: ir.Expr, shape: ir.Shape) -> ir.Expr:
        def leaf(expr: ir.Expr) -> ir.Expr:
            match expr:
                case ir.Access():
                    return self._access(expr, shape)
                case ir.Var() if expr in self._wide:
                    return ir.Access(self._wide[expr], ir.identity(1))
                case ir.Var() if expr is self._loop.counter:
                    return self._index_as_value(ir.Index.of(expr), shape)
                case ir.Position(index):
                    return self._index_as_value(index, shape)
                case ir.Var() | ir.Const() | ir.Op():
                    return expr
                case _:
                    assert_never(expr)

        return walk.rewrite(value, leaf)

    def _with_new_axis(self, atom: ir.Axis | ir.Var) -> ir.Index:
        """The counter becomes axis 0, and the statement's own axes move up by one."""
        if isinstance(atom, ir.Axis):
            return ir.Index.of(ir.Axis(atom.number + 1))
        if atom is self._loop.counter:
            return ir.Index.of(ir.Axis(0)) * self._extent.step + self._extent.start
        return ir.Index.of(atom)

    def _is_computed(self, index: ir.Index) -> bool:
        """Whether it is made of something that has become an array."""
        return any(isinstance(atom, ir.Lookup) or atom in self._wide for atom in index.atoms())

    def _index_as_value(self, index: ir.Index, shape: ir.Shape) -> ir.Expr:
        if not self._is_computed(index):
            return ir.Position(index.map(self._with_new_axis))
        total = _number(index.offset)
        for atom, coefficient in index.terms:
            match atom:
                case ir.Var():
                    term = self._value(atom, shape)
                case ir.Wrap(inner, period):
                    term = ir.Op("remainder", (self._index_as_value(inner, shape), _number(period)), ir.INT)
                case ir.Lookup():
                    term = ir.Position(self._lookup(atom, shape))
                case ir.Axis():
                    term = ir.Position(self._with_new_axis(atom))
                case _:
                    assert_never(atom)
            if coefficient != 1:
                term = ir.Op("multiply", (term, _number(coefficient)), ir.INT)
            total = ir.Op("add", (total, term), ir.INT)
        return total

    def _lookup(self, lookup: ir.Lookup, shape: ir.Shape) -> ir.Index:
        return ir.Index.of(ir.Lookup(self._access(lookup.source, shape), lookup.period))

    def _access(self, access: ir.Access, shape: ir.Shape, stores: bool = False) -> ir.Access:
        indices = [
            self._index(i, n, shape, stores) for i, n in zip(access.indices, access.buffer.shape, strict=True)
        ]
        if access.buffer in self._wide:
            return ir.Access(self._wide[access.buffer], (ir.Index.of(ir.Axis(0)), *indices))
        return ir.Access(access.buffer, tuple(indices))

    def _moving_slice(self, index: ir.Index, period: int, shape: ir.Shape) -> ir.Index | None:
        """The index of a slice that moves, to be taken modulo `period`. Only its start is stored."""
        atoms = [atom for atom, _ in index.terms]
        if any(isinstance(a, ir.Wrap) for a in atoms) or not any(isinstance(a, ir.Axis) for a in atoms):
            return None
        total = ir.Index(index.offset)
        for atom, coefficient in index.terms:
            if isinstance(atom, ir.Lookup):
                term = self._lookup(atom, shape)
            elif isinstance(atom, ir.Var) and atom in self._wide:
                start = ir.Op("remainder", (self._value(atom, ()), _number(period)), ir.INT)
                term = ir.Index.of(ir.Lookup(self._stored("index", start, stands_for=ir.UNNAMED), period))
            else:
                term = ir.Index.of(atom).map(self._with_new_axis)
            total += term * coefficient
        return total

    def _index(self, index: ir.Index, length: int, shape: ir.Shape, stores: bool) -> ir.Index:
        """Iterations that a branch or a check rules out are computed too, so every index is kept in range."""
        atom, factor = index.terms[0] if len(index.terms) == 1 else (None, 0)
        is_guarded_store = stores and self._guard is not None
        if isinstance(atom, ir.Lookup) and not is_guarded_store:
            return self._lookup(atom, shape) * factor + index.offset
        if self._is_computed(index):
            if is_guarded_store:
                raise _Serial
            if isinstance(atom, ir.Wrap) and not stores:
                moving = self._moving_slice(atom.index, atom.period, shape)
                if moving is not None:
                    return ir.Index.of(ir.Wrap(moving, atom.period)) * factor + index.offset
            stored = self._stored("index", self._index_as_value(index, shape), shape, stands_for=ir.UNNAMED)
            return ir.Index.of(ir.Lookup(stored, length))
        wide, box = index.map(self._with_new_axis), (len(self._extent), *shape)
        touched = reach(wide, box)
        always_runs = self._guard is None and not self._has_checks
        if (touched[0] >= 0 and touched[-1] < length) if touched else always_runs:
            return wide
        moved = reach_from_zero(wide, box)
        if stores and moved[-1] - moved[0] >= length:
            raise _Serial  # Wrapping would make two iterations store to one element.
        return ir.Index.of(ir.Wrap(wide, length)) if wide.terms else ir.Index(wide.offset % length)
