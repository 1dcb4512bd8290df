"""How the *team*, the threads of one run, synchronises, and how the driver launches its kernels.

The host may change its request at any moment, but all threads have to stop at the same iteration. So one
thread *latches* the request, by copying it for all: the last to reach a barrier, or the first to end a sweep.

Within a sweep a thread waits only for its neighbours. All threads wait at a barrier only between loops, and
where a reduction or an element is read. A long wait gives up the core.

Each function here is inlined where it is called, so it may return only at its end.
"""

from typing import Any

from stencil_nb.compile.backends import Request
from stencil_nb.compile.backends.numba.llvm.primitives import (
    Table,
    address_of,
    at,
    call,
    call_c,
    count_in,
    int64,
    past,
    replace_if,
    tell,
    watch,
    write,
)
from stencil_nb.compile.backends.numba.support.table_layout import (
    Channel,
    Member,
    Patience,
    Record,
    Site,
    Sweep,
    Tally,
    Team,
)


def spin(team: Table, table: Table, position: int64, least: int64) -> None:
    """Until a cell is at least some value. Giving way keeps this tolerable with more threads than cores."""
    spins = 0
    while watch(table, position) < least:
        spins += 1
        if spins > Patience.SPINS:
            call_c(team[Team.YIELD])


def barrier(team: Table) -> None:
    if team[Team.THREADS] > 1:
        following = watch(team, Team.GENERATION) + 1
        if count_in(team, Team.ARRIVED) + 1 == team[Team.THREADS]:
            tell(team, Team.ARRIVED, 0)
            tell(team, Team.LATCHED, watch(team, Team.REQUEST))
            tell(team, Team.GENERATION, following)
        spin(team, team, Team.GENERATION, following)


def latch_request(team: Table, latch: Table, number: int64) -> int64:
    """The host's request as it was when the first thread came to this numbered point. No thread waits."""
    seen, stamp = watch(latch, 0), number << 2
    if seen < stamp:
        replace_if(latch, seen, stamp | watch(team, Team.REQUEST))
    return watch(latch, 0) & 3


def is_abandoned(team: Table) -> Any:
    return watch(team, Team.REQUEST) == Request.ABANDON


def keep_tally(team: Table, last: int64, following: int64) -> None:
    """A group's time runs from its first launch to the barrier after its last. Either `Sweep` may be 0."""
    if last != following:
        tally = at(at(last if last else following)[Sweep.TALLY])
        call_c(team[Team.CLOCK], address_of(past(tally, Tally.NOW)), 1)
        now = 1_000_000_000 * tally[Tally.NOW] + tally[Tally.NOW + 1]
        if last:
            tally[Tally.NANOSECONDS] += now - tally[Tally.SINCE]
        if following:
            at(at(following)[Sweep.TALLY])[Tally.SINCE] = now
    if following:
        at(at(following)[Sweep.TALLY])[Tally.LAUNCHES] += 1


def launch(me: Table, kernel: int64, final: bool, arguments: tuple[Any, ...], shown: tuple[Any, ...]) -> None:
    """Queue a kernel. It runs when its sweep is full, or at the next `flush` or `wait`.

    `shown` are the whole arrays to which the final iteration copies folded temporaries.
    """
    is_repeat = (kernel == me[Member.REPEATED]) & (me[Member.ITERATION] < me[Member.UNTIL])
    record = past(me, Member.STAGED + int64(is_repeat) * me[Member.FREE])
    record[Record.STATE] = 1 + int64(final)
    write(past(record, Record.ARGUMENTS), arguments + shown)
    if is_repeat:
        me[Member.ITERATION] += 1
        me[Member.FREE] += at(me[Member.TEAM])[Team.RECORD_CELLS]
    else:
        call(at(me[Member.TEAM])[Team.SUBMIT], me, kernel)


def wait(me: Table) -> None:
    """Go on when every thread has come here, and all that was launched has run."""
    call(at(me[Member.TEAM])[Team.SUBMIT], me, 0)


def flush(me: Table) -> None:
    """`wait`, if anything has been launched since the last barrier."""
    if me[Member.GROUP] | me[Member.AWAITED]:
        wait(me)


def request_now(me: Table) -> int64:
    """What the host wants, for a thread that is working alone."""
    return watch(at(me[Member.TEAM]), Team.REQUEST)


def request(me: Table) -> int64:
    """What the host wanted when the threads last agreed on that."""
    if at(me[Member.TEAM])[Team.THREADS] > 1:
        me[Member.IDLE] += 1
        if me[Member.IDLE] > Patience.IDLE_ITERATIONS:
            wait(me)
        wanted = me[Member.AGREED]
    else:
        wanted = request_now(me)
    return wanted


def call_library(me: Table, site: int64, operands: tuple[Any, ...]) -> None:
    """Make a `Call`, after all that was launched. In Python, it leaves an `Outcome` with the team."""
    write(past(me, Member.OPERANDS), operands)
    call(at(site)[Site.ROUTINE], me, at(site))


def exchange(me: Table, channel: int64, buffers: tuple[Any, ...]) -> None:
    """Send planes of these buffers to other ranks. What first touches a halo waits for theirs."""
    wait(me)
    write(past(at(channel), Channel.BUFFERS), buffers)
    call(at(channel)[Channel.ROUTINE], me, at(channel))
