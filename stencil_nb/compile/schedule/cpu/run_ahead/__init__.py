"""Run ahead of a loop's reductions, so that its iterations can be temporally blocked.

    while err > tol:                    while err > tol:
        v = f(u)                            save u
        err = max(abs(v - u))               for k in range(trips): v = f(u); kept[k] = abs(v - u) by planes
        log.append(err)         ->          for k in range(trips): err = max(kept[k]); log.append(err)
        u = v                                   if not err > tol: restore u, and run only k trips instead
                                            v = f(u); err = max(abs(v - u)); log.append(err); u = v

The first inner loop has all the work on arrays, and waits for nothing. The second, the *review*, has the
scalars and the logs. A loop that no test can end saves nothing. `codegen/running_ahead.py` chooses `trips`.

This is not a `Pass`: the CPU's pipeline takes the result only if it can be blocked, and fits in memory.

Needs: an innermost loop whose work on arrays does not depend on a reduction, and no other writers.
Right because only iterations that the review has seen to go on are kept, and a plain iteration follows them.
That one is the only kind that can be a loop's last, so it leaves all that the user can see.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import BranchShares
from stencil_nb.compile.passes.axis_order import order_axes
from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.passes.instrument.hoist_checks import without_data
from stencil_nb.compile.passes.lowering.unroll_by_two import unroll_by_two
from stencil_nb.compile.schedule.cpu.run_ahead.arrays import always_bound, arrays_ahead, renamed, whole_copy
from stencil_nb.compile.schedule.cpu.run_ahead.review import Review
from stencil_nb.compile.schedule.cpu.run_ahead.usual_path import (
    Stretch,
    deciding,
    prologue_of,
    usual_path,
    with_tests_noted,
)
from stencil_nb.compile.schedule.obstacles import Obstacle

_Plain = ir.Allocate | ir.Alias | ir.Assign | ir.Reduce | ir.Let | ir.Check | ir.If
_USUAL_TRIPS = 32
"""Of a loop that is worth running ahead. It limits the depth of an inner loop's sweeps."""


def reduces_often(loop: ir.Loop) -> bool:
    """Whether half of its iterations or more have a reduction to a scalar."""
    shares = BranchShares(loop.body)

    def share(block: ir.Block) -> float:
        found = [float(isinstance(s, ir.Reduce) and isinstance(s.result, ir.Var)) for s in block]
        for branch in (statement for statement in block if isinstance(statement, ir.If)):
            then, otherwise = shares.of(branch)
            found.append(then * share(branch.then) + otherwise * share(branch.otherwise))
        return max(found, default=0)

    has_reductions = any(isinstance(statement, ir.Reduce) for statement in walk.statements(loop.body))
    return has_reductions and any(share(stretch.block) >= 0.5 for stretch in usual_path(loop))


def ways_ahead(loop: ir.Loop, program: ir.Program, in_pairs: bool) -> Iterator[ir.Loop]:
    """The loop with one that runs ahead at the top of its body: unrolled by two, and not. Raises Obstacle."""
    inside = walk.readers((loop,))
    visible = {*program.outputs, *(walk.readers(program.body) - inside)}
    loop, tests = with_tests_noted(loop)
    path = usual_path(loop)
    statements = walk.statements(tuple(chain.from_iterable(stretch.block for stretch in path)))
    if loop.refresh or not all(isinstance(statement, _Plain) for statement in statements):
        raise Obstacle("it holds a loop, a call or a double buffer")
    review = Review(path, program)
    arrays = arrays_ahead(loop, review.path, visible)
    lead = _lead(loop, review.left_to_arrays(arrays.block), arrays.swaps, review)
    if program.keeps_unused_work and walk.allocated(arrays.block) - walk.readers(arrays.block).keys():
        raise Obstacle("values that nothing reads have to raise their errors")
    if _may_leave_an_array(lead, loop, path, review, program):
        raise Obstacle("a step that is run ahead could index past the end of an array")

    symbols = deciding(loop)
    has_verdicts = any(v.dtype == ir.BOOL and v in symbols for v in review.kept)
    ahead = ir.RunAhead(
        review.slot,
        review.thread,
        review.most_trips,
        review.block(),
        review.stands,
        (*review.kept.values(), *review.probes),
        first=arrays.first,
        prologue=prologue_of(loop),
        tests=tuple(tests),
        is_foreseeable=bool(tests) and not has_verdicts,
    )
    swapped = {carry.symbol for carry in arrays.swaps}
    is_stale = walk.written(lead.body) & swapped - arrays.overwritten
    pair = unroll_by_two(lead, ir.Program((), (lead,), ())) if in_pairs and not is_stale else None
    single = ir.UnrolledLoop(
        lead.counter,
        lead.counter,
        lead.stop,
        lead.step,
        lead.carries,
        lead.body,
        None,
        lead.span,
        lead.expected_iterations,
        factor=1,
    )
    for unrolled in filter(None, (pair, single)):
        changed = walk.written(unrolled.body) - walk.allocated(unrolled.body) - set(ahead.storage)
        changed |= swapped if changed & swapped and unrolled is single else set()
        changed = (changed | review.logs) - (arrays.overwritten & swapped if unrolled is single else set())
        order = dict.fromkeys(chain(*([*walk.reads(s), *walk.writes(s)] for s in (*statements, loop))))
        saved = [b for b in order if b in changed and isinstance(b, ir.Buffer) and not b.is_tape]
        with_way_back = _with_way_back(ahead, saved, loop, program) if loop.proceed else ahead
        yield replace(loop, body=(replace(unrolled, ahead=with_way_back), *loop.body))


def _lead(loop: ir.Loop, block: ir.Block, swaps: tuple[ir.Carry, ...], review: Review) -> ir.Loop:
    """The work on arrays, with copies of the scalars that it needs."""
    lets = (statement for statement in walk.statements(block) if isinstance(statement, ir.Let))
    names: dict[ir.Symbol, ir.Symbol] = {let.variable: replace(let.variable) for let in lets}
    block = walk.expand(ir.Program((), block, ()), lambda statement: (renamed(statement, names),)).body
    slot, following = review.slot, replace(review.slot)
    block += (ir.Let(following, ir.Op("add", (slot, ir.Const(1, ir.INT)), ir.INT)),)
    scalars = (c for c in loop.carries if isinstance(c.symbol, ir.Var))
    carries = [ir.Carry(c.symbol, c.symbol, names.get(c.following, c.following)) for c in scalars]
    lead = replace(
        loop,
        start=loop.counter,
        stop=ir.Var("ahead_until", ir.INT),
        carries=(*carries, *swaps, ir.Carry(slot, slot, following)),
        body=block,
        proceed=None,
        expected_iterations=loop.expected_iterations if loop.extent else _USUAL_TRIPS,
    )
    needed = (*review.kept.values(), *(carry.symbol for carry in swaps))
    (trimmed,) = order_axes(eliminate_dead_code(ir.Program((), (lead,), needed))).body
    assert isinstance(trimmed, ir.Loop)
    if not walk.readers((trimmed,)).keys().isdisjoint([*review.kept, *review.logs, *review.probes]):
        raise Obstacle("its arrays depend on a reduction")
    return trimmed


def _may_leave_an_array(
    lead: ir.Loop, loop: ir.Loop, path: list[Stretch], review: Review, program: ir.Program
) -> bool:
    """Whether an index may go out of range ahead. `hoist_checks` looks past no test on mere scalars."""
    is_outermost = bool(program.loop and loop.counter is program.loop.counter)
    accesses = [access for statement in walk.statements(lead.body) for access in walk.accesses(statement)]
    accesses = [a for a in accesses if not (a.buffer.is_tape and is_outermost)]  # Tapes last for a batch.
    variables = {atom for access in accesses for atom in access.atoms() if isinstance(atom, ir.Var)}
    if variables <= {review.slot, review.thread}:
        return False
    data: set[ir.Symbol] = set()
    without_data((replace(loop, proceed=None),), data)
    exits = [stretch.goes_on for stretch in path[: len(path) - is_outermost] if stretch.goes_on]
    has_checks = any(walk.has_checks(stretch.block) for stretch in path)
    return has_checks or any(data.isdisjoint(walk.symbols(each)) for each in exits)


def _with_way_back(
    ahead: ir.RunAhead, saved: list[ir.Buffer], loop: ir.Loop, program: ir.Program
) -> ir.RunAhead:
    """An array that the next plain iteration makes anew, as `old = u.copy()` does, lends its memory."""
    if not program.shared.isdisjoint(saved):
        raise Obstacle("it writes to views that overlap")
    made = walk.allocated(loop.body) & always_bound(loop.body) - walk.moved_symbols(program.body)
    idle = [
        b
        for b in program.outputs
        if isinstance(b, ir.Buffer) and b in made and not program.has_final_iteration
    ]
    copies, storage = {}, list(ahead.storage)
    for buffer in saved:
        layout = buffer.dtype, buffer.shape, buffer.packed_strides
        copies[buffer] = next(
            (b for b in idle if b.layout == layout), ir.Buffer(f"{buffer.name}_saved", *layout)
        )
        idle = [b for b in idle if b is not copies[buffer]]
        storage.append(copies[buffer])

    def ordered(statements: Iterator[ir.Assign]) -> ir.Block:
        return order_axes(ir.Program((), tuple(statements), ())).body

    save = ordered(whole_copy(copy, buffer, loop) for buffer, copy in copies.items())
    restore = ordered(whole_copy(buffer, copy, loop) for buffer, copy in copies.items())
    return replace(ahead, storage=tuple(storage), save=save, restore=restore)
