"""The native code that carries out a channel's orders, which `backends/mpi/rank/channels.py` writes."""

from stencil_nb.compile.backends.numba.llvm.primitives import (
    Table,
    address_of,
    at,
    call_c,
    grid,
    move_bytes,
    past,
    uint8,
    vectors,
)
from stencil_nb.compile.backends.numba.support.barriers import barrier
from stencil_nb.compile.backends.numba.support.table_layout import Channel, Member, Order, Team


def communicate(me: Table, channel: Table) -> None:
    """Start a halo exchange, or finish the one that is awaited. The first thread alone calls MPI."""
    team, is_late = at(me[Member.TEAM]), me[Member.AWAITED] != 0
    order = at(channel[Channel.LATE_ORDERS if is_late else Channel.ORDERS])
    while me[Member.NUMBER] == 0 and order[Order.KIND] != Order.END:
        kind, other, count = order[Order.KIND], order[Order.OTHER], order[Order.BYTES]
        memory = channel[Channel.BUFFERS + order[Order.BUFFER]]
        planes = memory + order[Order.OFFSET]
        if kind == Order.START:
            call_c(channel[Channel.START], other)
        elif kind == Order.WAIT:
            # Giving way between tests keeps this tolerable with more ranks than cores.
            flag, status, tests = past(channel, Channel.FLAG), past(channel, Channel.STATUS), 0
            flag[0] = 0
            while not (call_c(channel[Channel.TEST], other, address_of(flag), address_of(status)) or flag[0]):
                tests += 1
                if tests > 50:
                    call_c(team[Team.YIELD])
        elif not memory:  # No branch has yet given this name an array.
            pass
        elif kind == Order.PACK:
            move_bytes(other, planes, count)
        elif kind == Order.UNPACK:
            move_bytes(planes, other, count)
        else:
            ours, theirs = grid(uint8, planes, (1,)), grid(uint8, other, (1,))
            for k in vectors(count):
                ours[k] = ours[k] | theirs[k]
        order = past(order, Order.CELLS)
    barrier(team)
    me[Member.AWAITED] = address_of(channel) if channel[Channel.LATE_ORDERS] and not is_late else 0
