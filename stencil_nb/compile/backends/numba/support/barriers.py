"""How the *team*, the threads of one run, synchronises, and how the driver launches its kernels.

The host may change its request at any moment, but all threads have to stop at the same iteration. So one
thread *latches* the request, by copying it for all: the last to reach a barrier, or the first to end a sweep.

Within a sweep a thread waits only for its neighbours. All threads wait at a barrier only between loops, and
where a reduction or an element is read. A long wait gives up the core.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stencil_nb.compile.backends import Request
from stencil_nb.compile.backends.numba.support.strided import WORD, Table, cell, read_cells, write_cells
from stencil_nb.compile.backends.numba.support.table_layout import Channel, Member, Record, Team

_SPINS = 2000
_IDLE_ITERATIONS = 256
"""Threads that launch nothing pass a barrier after this many iterations, to learn of any request."""
_POINTER = WORD.as_pointer()
_TRAMPOLINE = ir.FunctionType(ir.VoidType(), [WORD, *[_POINTER] * 4])


def _get(builder: ir.IRBuilder, table: ir.Value, position: int) -> ir.Value:
    return builder.load(cell(builder, table, position))


def _watch(builder: ir.IRBuilder, table: ir.Value, position: int) -> ir.Value:
    return builder.load_atomic(cell(builder, table, position), "acquire", 8)


def _tell(builder: ir.IRBuilder, table: ir.Value, position: int, value: ir.Value) -> None:
    builder.store_atomic(value, cell(builder, table, position), "release", 8)


def _team(builder: ir.IRBuilder, me: ir.Value) -> ir.Value:
    return builder.inttoptr(_get(builder, me, Member.TEAM), _POINTER)


def _is_shared(builder: ir.IRBuilder, team: ir.Value) -> ir.Value:
    return builder.icmp_signed(">", _get(builder, team, Team.THREADS), WORD(1))


def _spin(builder: ir.IRBuilder, team: ir.Value, watched: ir.Value, least: ir.Value) -> None:
    """Until a cell is at least some value. Giving way keeps this tolerable with more threads than cores."""
    done = builder.append_basic_block()
    with cgutils.for_range(builder, WORD(2**62)) as spin:
        with builder.if_then(builder.icmp_signed(">=", _watch(builder, watched, 0), least)):
            builder.branch(done)
        with builder.if_then(builder.icmp_signed(">", spin.index, WORD(_SPINS))):
            give_way = ir.FunctionType(ir.IntType(32), []).as_pointer()
            builder.call(builder.inttoptr(_get(builder, team, Team.YIELD), give_way), [])
    builder.branch(done)
    builder.position_at_end(done)


def _call(
    context: Any, builder: ir.IRBuilder, address: ir.Value, kinds: list[Any], values: list[Any]
) -> None:
    """Calling a function by its address lets it be compiled and cached on its own."""
    function = builder.inttoptr(address, context.call_conv.get_function_type(types.none, kinds).as_pointer())
    context.call_conv.call_function(builder, function, types.none, kinds, values)


def _submit(context: Any, builder: ir.IRBuilder, me: ir.Value, launch: ir.Value) -> None:
    _call(
        context, builder, _get(builder, _team(builder, me), Team.SUBMIT), [Table, types.int64], [me, launch]
    )


@intrinsic
def barrier(typing: Any, team: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        (team,) = args
        with builder.if_then(_is_shared(builder, team)):
            following = builder.add(_watch(builder, team, Team.GENERATION), WORD(1))
            earlier = builder.atomic_rmw("add", cell(builder, team, Team.ARRIVED), WORD(1), "acq_rel")
            is_last = builder.icmp_signed(
                "==", builder.add(earlier, WORD(1)), _get(builder, team, Team.THREADS)
            )
            with builder.if_then(is_last):
                _tell(builder, team, Team.ARRIVED, WORD(0))
                _tell(builder, team, Team.LATCHED, _watch(builder, team, Team.REQUEST))
                _tell(builder, team, Team.GENERATION, following)
            _spin(builder, team, cell(builder, team, Team.GENERATION), following)

    return types.none(team), lower


@intrinsic
def await_phase(typing: Any, team: Any, other: Any, phase: Any) -> Any:
    """Go on when another member has finished this many phases."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        _spin(builder, args[0], cell(builder, args[1], Member.PHASES), args[2])

    return types.none(team, other, types.int64), lower


@intrinsic
def finish_phase(typing: Any, me: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        _tell(builder, args[0], Member.PHASES, builder.add(_get(builder, args[0], Member.PHASES), WORD(1)))

    return types.none(me), lower


@intrinsic
def latch_request(typing: Any, team: Any, latch: Any, number: Any) -> Any:
    """The host's request as it was when the first thread came to this numbered point. No thread waits."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        team, latch, number = args
        seen, stamp = _watch(builder, latch, 0), builder.shl(number, WORD(2))
        with builder.if_then(builder.icmp_signed("<", seen, stamp)):
            builder.cmpxchg(
                latch, seen, builder.or_(stamp, _watch(builder, team, Team.REQUEST)), "acq_rel", "acquire"
            )
        return builder.and_(_watch(builder, latch, 0), WORD(3))

    return types.int64(team, latch, types.int64), lower


@intrinsic
def wait(typing: Any, me: Any) -> Any:
    """Go on when every thread has come here, and all that was launched has run."""
    return types.none(me), lambda context, builder, _, args: _submit(context, builder, args[0], WORD(0))


@intrinsic
def flush(typing: Any, me: Any) -> Any:
    """`wait`, if anything has been launched since the last barrier."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        unfinished = builder.or_(*(_get(builder, args[0], k) for k in (Member.GROUP, Member.AWAITED)))
        with builder.if_then(builder.icmp_signed("!=", unfinished, WORD(0))):
            _submit(context, builder, args[0], WORD(0))

    return types.none(me), lower


@intrinsic
def request(typing: Any, me: Any) -> Any:
    """What the host wanted when the threads last agreed on that."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        (me,), team = args, _team(builder, args[0])
        with builder.if_then(_is_shared(builder, team)):
            idle = builder.add(_get(builder, me, Member.IDLE), WORD(1))
            builder.store(idle, cell(builder, me, Member.IDLE))
            with builder.if_then(builder.icmp_signed(">", idle, WORD(_IDLE_ITERATIONS))):
                _submit(context, builder, me, WORD(0))
        agreed = _get(builder, me, Member.AGREED)
        return builder.select(_is_shared(builder, team), agreed, _watch(builder, team, Team.REQUEST))

    return types.int64(me), lower


@intrinsic
def request_now(typing: Any, me: Any) -> Any:
    """What the host wants, for a thread that is working alone."""
    return types.int64(me), lambda context, builder, _, args: _watch(
        builder, _team(builder, args[0]), Team.REQUEST
    )


@intrinsic
def is_abandoned(typing: Any, team: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return builder.icmp_signed("==", _watch(builder, args[0], Team.REQUEST), WORD(Request.ABANDON.value))

    return types.boolean(team), lower


@intrinsic
def launch(typing: Any, me: Any, kernel: Any, final: Any, arguments: Any, shown: Any) -> Any:
    """Queue a kernel. It runs when its sweep is full, or at the next `flush` or `wait`.

    `shown` are the whole arrays to which the final iteration copies folded temporaries.
    """
    kinds = [types.unliteral(kind) for kind in arguments]

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        # The arguments have to arrive as arguments, because only those can be declared not to overlap.
        trampoline = ir.Function(builder.module, _TRAMPOLINE, builder.module.get_unique_name("trampoline"))
        trampoline.linkage = "internal"
        inner, (function, *tables, record) = ir.IRBuilder(trampoline.append_basic_block()), trampoline.args
        values = read_cells(context, inner, cell(inner, record, Record.ARGUMENTS), kinds)
        _call(context, inner, function, [Table] * len(tables) + kinds, [*tables, *values])
        inner.ret_void()

        me, kernel, final, *given = args
        head = [builder.add(builder.zext(final, WORD), WORD(1)), builder.ptrtoint(trampoline, WORD)]
        values = [*head, *(value for group in given for value in cgutils.unpack_tuple(builder, group))]
        record = cell(builder, me, Member.STAGED)
        write_cells(context, builder, record, [types.int64] * 2 + kinds + list(shown), values)
        _submit(context, builder, me, kernel)

    return types.none(Table, types.int64, types.boolean, types.Tuple(kinds), shown), lower


@intrinsic
def run_kernel(typing: Any, function: Any, task: Any, sizes: Any, part: Any, record: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        builder.call(
            builder.inttoptr(_get(builder, args[-1], Record.TRAMPOLINE), _TRAMPOLINE.as_pointer()), args
        )

    return types.none(types.int64, *[Table] * 4), lower


@intrinsic
def call(typing: Any, function: Any, tables: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        _call(context, builder, args[0], list(tables), cgutils.unpack_tuple(builder, args[1]))

    return types.none(types.int64, tables), lower


@intrinsic
def call_c(typing: Any, function: Any, addresses: Any) -> Any:
    """A C function that takes pointers and returns an int."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        pointers = [builder.inttoptr(a, _POINTER) for a in cgutils.unpack_tuple(builder, args[1])]
        kind = ir.FunctionType(ir.IntType(32), [_POINTER] * len(pointers))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), pointers)

    return types.int32(types.int64, addresses), lower


@intrinsic
def exchange(typing: Any, me: Any, channel: Any, buffers: Any) -> Any:
    """Send planes of these buffers to other ranks. What first touches a halo waits for theirs."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        me, table = args[0], builder.inttoptr(args[1], _POINTER)
        _submit(context, builder, me, WORD(0))
        addresses = cgutils.unpack_tuple(builder, args[2])
        write_cells(context, builder, cell(builder, table, Channel.BUFFERS), list(buffers), addresses)
        _call(context, builder, _get(builder, table, Channel.ROUTINE), [Table, Table], [me, table])

    return types.none(Table, types.int64, buffers), lower


NAMES = {
    "exchange": exchange,
    "wait": wait,
    "flush": flush,
    "request": request,
    "request_now": request_now,
    "launch": launch,
}
