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
        elif memory:  # Otherwise no branch has yet given this name an array.
            for plane in range(order[Order.PLANES]):
                own = memory + order[Order.OFFSET] + plane * order[Order.PLANE_STRIDE]
                for _ in range(order[Order.ROWS]):
                    target, source = own, other
                    if kind == Order.PACK:
                        target, source = other, own
                    if kind == Order.COMBINE:
                        ours, theirs = grid(uint8, target, (1,)), grid(uint8, source, (1,))
                        for k in vectors(count):
                            ours[k] = ours[k] | theirs[k]
                    elif count == 8 and not (target | source) & 7:  # As in a face across the fastest axis.
                        at(target)[0] = at(source)[0]
                    else:
                        move_bytes(target, source, count)
                    own, other = own + order[Order.ROW_STRIDE], other + count
        order = past(order, Order.CELLS)
    barrier(team)
    me[Member.AWAITED] = address_of(channel) if channel[Channel.LATE_ORDERS] and not is_late else 0
