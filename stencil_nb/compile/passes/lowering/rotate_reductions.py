"""Loop rotation: make the reduction that sets a step's size at the end of the step before.

    for n:                              for n:
        top = max(abs(u))       ->          if n == start: ahead = max(abs(u))
        u += f(u, top)                      top = ahead
                                            u += f(u, top)
                                            ahead = max(abs(u))

The reduction then joins the kernel that makes its operands, and a step is one pass over memory, not two.
Temporaries that it reads, such as a speed, are computed afresh from the fields.

Needs: no other writers and no other ranks. It comes last, since other passes expect no variable to outlive
an iteration unless it is a carry.
Right because nothing changes the fields between their last store and the next iteration's reduction, and
each call of a compiled loop starts afresh. The last iteration's extra reduction is never read, and its roots
and divisions get harmless operands, so that it gives no warning.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import cost
from stencil_nb.compile.ir.predication import harmless
from stencil_nb.compile.passes.inline_temporaries import substituted

_DEAREST = 48
"""In additions for each element. Past this, computing temporaries afresh costs more than reading them."""


def rotate_reductions(program: ir.Program) -> ir.Program:
    memories = walk.alias_classes(program.body)
    return replace(program, body=walk.map_loops(program.body, lambda loop: _rotated(loop, memories)))


def _rotated(loop: ir.Loop, memories: Mapping[ir.Symbol, ir.Symbol]) -> ir.Loop:
    slots, at_start = [[statement] for statement in loop.body], []
    for position, reduction in _step_sizes(loop):
        alone = _from_fields(reduction, position, loop, memories)
        if not (alone and (end := _at_end(alone, loop, memories))):
            continue
        assert isinstance(reduction.result, ir.Var)
        ahead, last = ir.Var(f"{reduction.result.name}_ahead", reduction.result.dtype), max(end[0], position)
        if quiet := _quiet_at_last(replace(end[1], result=ahead), loop, loop.body[last + 1 :]):
            at_start.append(replace(alone, result=ahead))
            slots[position][0] = ir.Let(reduction.result, ahead, reduction.spans)
            slots[last] += quiet
    if not at_start:
        return loop
    once = ir.If(ir.Op("equal", (loop.counter, loop.start), ir.BOOL), tuple(at_start), (), loop.span)
    return replace(loop, body=(once, *(statement for slot in slots for statement in slot)))


def _quiet_at_last(reduction: ir.Reduce, loop: ir.Loop, rest: ir.Block) -> ir.Block:
    """The reduction, with harmless operands if no iteration follows. Empty if that cannot be done."""
    is_wanted = ir.Var("goes_on", ir.BOOL)
    guarded: dict[ir.Expr, ir.Expr] = {}
    for part in walk.subexpressions(reduction.value):
        rebuilt = (
            replace(part, args=tuple(guarded[a] for a in part.args)) if isinstance(part, ir.Op) else part
        )
        guarded[part] = harmless(rebuilt, is_wanted)
    if is_wanted not in walk.symbols(value := guarded[reduction.value]):
        return (reduction,)
    if _is_rounded(reduction):
        return ()

    goes_on: ir.Expr = ir.Const(True, ir.BOOL)
    if loop.stop:
        following = ir.Op("add", (loop.counter, ir.Const(loop.step, ir.INT)), ir.INT)
        goes_on = ir.Op("less" if loop.step > 0 else "greater", (following, loop.stop), ir.BOOL)
    if loop.proceed and (proceed := _known_before(rest, loop.proceed)):
        goes_on = ir.Op("logical_and", (goes_on, proceed), ir.BOOL)
    # In a loop with a branch, the host believes a flag only if the arrays bear it out.
    elif loop.proceed and not any(isinstance(s, ir.If) and not s.is_prologue for s in loop.body):
        return ()
    return ir.Let(is_wanted, goes_on, reduction.spans), replace(reduction, value=value)


def _known_before(block: ir.Block, value: ir.Expr) -> ir.Expr | None:
    """What `value` will be after the block, if that follows from the scalars before it."""
    for statement in reversed(block):
        if not walk.written((statement,)).isdisjoint(walk.symbols(value)):
            if not isinstance(statement, ir.Let) or walk.loads(statement.value):
                return None
            value = _with_value(value, statement)
    return value


def _is_rounded(reduction: ir.Reduce) -> bool:
    """If so, a longer expression would be summed in other lanes, and so round differently."""
    return reduction.op in ("add", "multiply") and reduction.value.dtype.kind in "fc"


def _step_sizes(loop: ir.Loop) -> Iterator[tuple[int, ir.Reduce]]:
    """The reductions over a grid whose results an array statement of the same iteration reads."""
    if isinstance(loop.body[0] if loop.body else None, ir.UnrolledLoop) or walk.loads(loop.start):
        return
    for position, reduction in enumerate(loop.body):
        if isinstance(reduction, ir.Reduce) and isinstance(reduction.result, ir.Var) and reduction.shape[1:]:
            derived: set[ir.Symbol] = {reduction.result}
            for later in walk.statements(loop.body[position + 1 :]):
                if not derived.isdisjoint(walk.reads(later)):
                    if isinstance(later, ir.Assign) and later.shape:
                        yield position, reduction
                        break
                    derived.update(symbol for symbol in walk.writes(later) if isinstance(symbol, ir.Var))


def _writers(block: ir.Block) -> Counter[ir.Symbol]:
    return Counter(symbol for statement in walk.statements(block) for symbol in walk.writes(statement))


def _stored(block: ir.Block, memories: Mapping[ir.Symbol, ir.Symbol]) -> set[ir.Symbol]:
    """The memories whose contents may change."""
    stores = (s for s in walk.statements(block) if not isinstance(s, ir.Alias))
    return {memories.get(symbol, symbol) for store in stores for symbol in walk.writes(store)}


def _from_fields(
    reduction: ir.Reduce, position: int, loop: ir.Loop, memories: Mapping[ir.Symbol, ir.Symbol]
) -> ir.Reduce | None:
    """The same value, from the arrays as an iteration finds them and from scalars that never change."""
    before, writers = loop.body[:position], _writers(loop.body)
    made = {s.buffer for s in before if isinstance(s, ir.Allocate) and s.buffer not in memories}
    for earlier in reversed(before):
        reads = walk.reads(reduction)
        if isinstance(earlier, ir.Let) and earlier.variable in reads and writers[earlier.variable] == 1:
            if walk.loads(earlier.value):
                return None
            reduction = replace(reduction, value=_with_value(reduction.value, earlier))
        elif isinstance(earlier, ir.Assign) and (buffer := earlier.target.buffer) in reads:
            if _is_rounded(reduction) or not (
                buffer in made and writers[buffer] == 2 and earlier.covers_target
            ):
                return None
            reduction = substituted(earlier, reduction)
    reads, stored = walk.reads(reduction), _stored(before, memories)
    varying = {*writers, loop.counter, *(carry.symbol for carry in loop.carries)}
    if (
        reduction.only
        or cost(reduction.value) > _DEAREST
        or any(map(walk.index_operands, walk.accesses(reduction)))  # A check may have to come first.
        or any(isinstance(s, ir.Var) and s in varying for s in [*reads, *walk.symbols(loop.start)])
        or any(memories.get(symbol, symbol) in stored for symbol in reads)
        or not walk.written(before).isdisjoint(reads)
    ):
        return None
    return reduction


def _with_value(root: ir.Expr, let: ir.Let) -> ir.Expr:
    return walk.rewrite(root, lambda leaf: let.value if leaf is let.variable else leaf)


def _at_end(
    reduction: ir.Reduce, loop: ir.Loop, memories: Mapping[ir.Symbol, ir.Symbol]
) -> tuple[int, ir.Reduce] | None:
    """The next iteration's reduction in this one's names, and where the last store that it needs is."""
    following = {carry.symbol: carry.following for carry in loop.carries}
    bound = Counter(s.buffer for s in walk.statements(loop.body) if isinstance(s, ir.Alias | ir.Allocate))
    sources = {s.buffer: s.source for s in loop.body if isinstance(s, ir.Alias) and bound[s.buffer] == 1}
    made = {s.buffer for s in loop.body if isinstance(s, ir.Allocate) and bound[s.buffer] == 1}
    inner = {c.symbol for s in walk.statements(loop.body) if isinstance(s, ir.AnyLoop) for c in s.carries}
    names: dict[ir.Symbol, ir.Symbol] = {}
    for buffer in (symbol for symbol in walk.reads(reduction) if isinstance(symbol, ir.Buffer)):
        name = following.get(buffer, buffer)
        while isinstance(name, ir.Buffer) and name in sources:
            name = sources[name]
        if name in inner or (name in bound and name not in made):  # A branch or a loop decides its memory.
            return None
        names[buffer] = name
    wanted = {memories.get(name, name) for name in names.values()}
    stores = [
        k for k, statement in enumerate(loop.body) if not wanted.isdisjoint(_stored((statement,), memories))
    ]
    if not stores or not isinstance(loop.body[stores[-1]], ir.Assign):
        return None
    return stores[-1], replace(reduction, value=walk.rename(reduction.value, names))
