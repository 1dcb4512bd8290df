"""How the threads of one run meet, and how the driver calls a kernel.

The last thread to reach the barrier copies the host's request for all, so that they all see the same one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stencil_nb.compile.backends.numba.support.grids import WORD, Table, cell

# The cells of a team. What different threads write lies on different cache lines.
THREADS, YIELD, REQUEST, WRITTEN, ARRIVED, GENERATION, LATCHED, TEAM_CELLS = 0, 1, 2, 3, 16, 32, 33, 48
# The cells of a plan: the kernel, its sizes, whether it has wedges, then two tables of tasks for each thread.
_FUNCTION, _SIZES, _HAS_WEDGES, _TASKS = 0, 1, 2, 3
_SPINS = 2000


def _barrier(module: ir.Module) -> ir.Function:
    function = cgutils.get_or_insert_function(
        module, ir.FunctionType(ir.VoidType(), [WORD.as_pointer()]), "barrier"
    )
    if function.blocks:
        return function
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder, (team,) = ir.IRBuilder(function.append_basic_block()), function.args
    generation = builder.load_atomic(cell(builder, team, GENERATION), "acquire", 8)
    arrived = builder.add(
        builder.atomic_rmw("add", cell(builder, team, ARRIVED), WORD(1), "acq_rel"), WORD(1)
    )
    with builder.if_then(builder.icmp_signed("==", arrived, builder.load(cell(builder, team, THREADS)))):
        builder.store_atomic(WORD(0), cell(builder, team, ARRIVED), "monotonic", 8)
        builder.store(
            builder.load_atomic(cell(builder, team, REQUEST), "monotonic", 8), cell(builder, team, LATCHED)
        )
        builder.store_atomic(builder.add(generation, WORD(1)), cell(builder, team, GENERATION), "release", 8)
        builder.ret_void()
    with cgutils.for_range(builder, WORD(2**62)) as spin:
        now = builder.load_atomic(cell(builder, team, GENERATION), "acquire", 8)
        with builder.if_then(builder.icmp_signed("!=", now, generation)):
            builder.ret_void()
        with builder.if_then(builder.icmp_signed(">", spin.index, WORD(_SPINS))):
            give_way = ir.FunctionType(ir.IntType(32), []).as_pointer()
            builder.call(builder.inttoptr(builder.load(cell(builder, team, YIELD)), give_way), [])
    builder.ret_void()
    return function


def _is_shared(builder: ir.IRBuilder, team: ir.Value) -> ir.Value:
    return builder.icmp_signed(">", builder.load(cell(builder, team, THREADS)), WORD(1))


def _wait(builder: ir.IRBuilder, team: ir.Value) -> None:
    with builder.if_then(_is_shared(builder, team)):
        builder.call(_barrier(builder.module), [team])


@intrinsic
def wait(typing: Any, team: Any) -> Any:
    """Go on when every thread has come here."""
    return types.none(team), lambda context, builder, _, args: _wait(builder, args[0])


@intrinsic
def request(typing: Any, team: Any) -> Any:
    """What the host wanted when the threads last met."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        position = builder.select(_is_shared(builder, args[0]), WORD(LATCHED), WORD(REQUEST))
        return builder.load_atomic(cell(builder, args[0], position), "monotonic", 8)

    return types.int64(team), lower


@intrinsic
def request_now(typing: Any, team: Any) -> Any:
    """What the host wants, for a thread that is working alone."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return builder.load_atomic(cell(builder, args[0], REQUEST), "monotonic", 8)

    return types.int64(team), lower


@intrinsic
def launch(typing: Any, team: Any, thread: Any, plan: Any, arguments: Any) -> Any:
    """Run this thread's share of a kernel. Calling it by address lets it be compiled on its own."""
    kinds = [types.unliteral(kind) for kind in arguments]

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        members, number, address, values = args
        cells = builder.inttoptr(address, WORD.as_pointer())
        formal = [types.int64, types.int64, *kinds]
        kind = context.call_conv.get_function_type(types.none, formal).as_pointer()
        function = builder.inttoptr(builder.load(cell(builder, cells, _FUNCTION)), kind)
        phases = builder.add(builder.load(cell(builder, cells, _HAS_WEDGES)), WORD(1))
        tables = cell(builder, cells, builder.add(builder.shl(number, WORD(1)), WORD(_TASKS)))
        with cgutils.for_range(builder, phases) as phase:
            work = [
                builder.load(cell(builder, tables, phase.index)),
                builder.load(cell(builder, cells, _SIZES)),
            ]
            actual = [*work, *cgutils.unpack_tuple(builder, values, len(kinds))]
            context.call_conv.call_function(builder, function, types.none, formal, actual)
            _wait(builder, members)

    return types.none(Table, types.int64, types.int64, types.Tuple(kinds)), lower


NAMES = {"wait": wait, "request": request, "request_now": request_now, "launch": launch}
