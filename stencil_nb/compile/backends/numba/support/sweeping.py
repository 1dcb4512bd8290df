"""The native code that follows a plan. It is the same for every program, and is compiled once."""

from numba import int64, uint8

from stencil_nb.compile.backends.numba.support.barriers import (
    agree,
    await_phase,
    barrier,
    call,
    call_c,
    finish_phase,
    is_abandoned,
    run_kernel,
)
from stencil_nb.compile.backends.numba.support.strided import Table, address_of, at, grid, move_bytes, past
from stencil_nb.compile.backends.numba.support.table_layout import (
    Channel,
    Job,
    Launch,
    Member,
    Order,
    Part,
    Record,
    Share,
    Sweep,
    Team,
    Transfer,
    Zone,
)


def submit(me: Table, launch_address: int64) -> None:
    """Queue the staged record. With no launch: run what is queued, and meet the others."""
    team, launch = at(me[Member.TEAM]), at(launch_address)
    wave, index = (launch[Launch.WAVE], launch[Launch.INDEX]) if launch_address else (0, 0)
    if not wave or (me[Member.WAVE] and (me[Member.WAVE] != wave or not (index or at(wave)[Sweep.IS_WAVE]))):
        if me[Member.ITERATION] or me[Member.NEXT]:
            call(team[Team.SWEEP], (me,))
        barrier(team)
        me[Member.AGREED], me[Member.IDLE] = max(me[Member.AGREED], team[Team.LATCHED]), 0
    me[Member.WAVE] = wave
    if not wave:
        if me[Member.AWAITED]:
            call(at(me[Member.AWAITED])[Channel.ROUTINE], (me, at(me[Member.AWAITED])))
        return
    depth, functions = at(wave)[Sweep.DEPTH], at(wave)[Sweep.FUNCTIONS]
    if index < me[Member.NEXT]:
        me[Member.ITERATION] += 1
        if me[Member.ITERATION] == depth:
            call(team[Team.SWEEP], (me,))
    record = past(
        me, Member.STAGED + (1 + me[Member.ITERATION] * functions + index) * team[Team.RECORD_CELLS]
    )
    for position in range(launch[Launch.CELLS]):
        record[position] = me[Member.STAGED + position]
    me[Member.NEXT] = index + 1
    if index + 1 == functions and me[Member.ITERATION] + 1 == depth:
        call(team[Team.SWEEP], (me,))


def sweep(me: Table) -> None:
    """This thread's share of all that is queued."""
    team, wave = at(me[Member.TEAM]), at(me[Member.WAVE])
    share = at(wave[Sweep.THREADS + me[Member.NUMBER]])
    live, part = at(team[Team.SCRATCH] + share[Share.LIVE]), at(team[Team.SCRATCH] + share[Share.PART])
    zone = past(share, Share.NEIGHBOURS + 1 + share[Share.NEIGHBOURS])
    for phase in range(wave[Sweep.PHASES]):
        if me[Member.AWAITED] and phase == wave[Sweep.CALM_PHASES]:
            call(at(me[Member.AWAITED])[Channel.ROUTINE], (me, at(me[Member.AWAITED])))
        for k in range(share[Share.NEIGHBOURS]):
            other = past(at(team[Team.MEMBERS]), share[Share.NEIGHBOURS + 1 + k] * team[Team.MEMBER_CELLS])
            await_phase(team, other, me[Member.PHASES])
        zones, zone = zone[0], past(zone, 1)
        for _ in range(zones):
            across = zone[Zone.FIRST_ACROSS]
            while across < zone[Zone.END_ACROSS]:
                # The jobs that were launched and have work in this tile, each with its columns.
                job, count = past(zone, Zone.HEAD), 0
                for _ in range(zone[Zone.JOBS]):
                    left, pace = across - job[Job.DUE_ACROSS], job[Job.PACE_ACROSS]
                    right = left + job[Job.COLUMNS]
                    if pace > 1:
                        left, right = -(-left // pace), -(-right // pace)
                    left, right = max(left, job[Job.LOW_ACROSS]), min(right, job[Job.HIGH_ACROSS])
                    if left < right and me[job[Job.RECORD]] >= job[Job.STATE]:
                        live[count], live[count + 1], live[count + 2] = address_of(job), left, right
                        count += 3
                    job = past(job, job[Job.CELLS])
                part[Part.FRONT], front = across, zone[Zone.FIRST]
                while front < zone[Zone.END]:
                    k = 0
                    while k < count:
                        job = at(live[k])
                        start, pace = front - job[Job.DUE], job[Job.PACE]
                        stop = start + zone[Zone.CHUNK]
                        if pace > 1:
                            start, stop = -(-start // pace), -(-stop // pace)
                        start, stop = max(start, job[Job.LOW]), min(stop, job[Job.HIGH])
                        while start < stop:
                            # Several iterations in one sweep are short enough to wait for, and must stay
                            # whole.
                            if wave[Sweep.IS_ONE_ITERATION] and is_abandoned(team):
                                team[Team.TORN] = 1
                                break
                            end, window = min(stop, start + job[Job.MOST_PLANES]), past(job, Job.HEAD)
                            for w in range(job[Job.WINDOWS]):  # Stop where a ring comes round.
                                slot, planes = pace * start + window[0], window[1]
                                if slot >= planes:
                                    slot %= planes
                                part[Part.SLOTS + w] = slot - pace * start
                                room = planes - slot
                                end, window = (
                                    min(end, start + (room if pace == 1 else -(-room // pace))),
                                    past(window, 2),
                                )
                            part[Part.START], part[Part.STOP] = start, end
                            part[Part.LEFT], part[Part.RIGHT] = live[k + 1], live[k + 2]
                            record = past(me, job[Job.RECORD])
                            if job[Job.FUNCTION]:
                                run_kernel(job[Job.FUNCTION], window, at(job[Job.SIZES]), part, record)
                            else:
                                call(team[Team.COPY], (team, window, part, record))
                            start = end
                        k += 3
                    front += zone[Zone.CHUNK]
                across += zone[Zone.TILE]
            zone = past(zone, zone[Zone.CELLS])
        finish_phase(me)
    for k in range(1, 1 + wave[Sweep.DEPTH] * wave[Sweep.FUNCTIONS]):
        me[Member.STAGED + k * team[Team.RECORD_CELLS] + Record.STATE] = 0
    me[Member.ITERATION] = me[Member.NEXT] = me[Member.IDLE] = 0
    if team[Team.THREADS] > 1 and wave[Sweep.IS_WAVE]:
        # No thread is more sweeps ahead of another than there are threads.
        me[Member.SWEEPS] += 1
        ballot = past(at(team[Team.BALLOTS]), me[Member.SWEEPS] % (2 * team[Team.THREADS]))
        me[Member.AGREED] = max(me[Member.AGREED], agree(team, ballot, me[Member.SWEEPS]))


def copy(team: Table, task: Table, part: Table, record: Table) -> None:
    """Between a ring and another store."""
    start, left, front = part[Part.START], part[Part.LEFT], part[Part.FRONT]
    ring = team[Team.SCRATCH] + task[Transfer.RING] + (start + part[Part.SLOTS]) * task[Transfer.RING_PLANE]
    ring += (left - front) * task[Transfer.RING_COLUMN]
    store = (record[task[Transfer.WHOLE]] if task[Transfer.WHOLE] else team[Team.SCRATCH]) + task[
        Transfer.STORE
    ]
    store += (
        start * task[Transfer.STORE_PLANE]
        + left * task[Transfer.STORE_COLUMN]
        - front * task[Transfer.STORE_FRONT]
    )
    planes, columns, run = part[Part.STOP] - start, part[Part.RIGHT] - left, task[Transfer.RUN]
    if run == task[Transfer.RING_COLUMN] == task[Transfer.STORE_COLUMN]:
        run, columns = run * columns, 1
    if run == task[Transfer.RING_PLANE] == task[Transfer.STORE_PLANE]:
        run, planes = run * planes, 1
    for i in range(planes):
        for j in range(columns):
            for k in range(task[Transfer.ROWS]):
                here = (
                    ring
                    + i * task[Transfer.RING_PLANE]
                    + j * task[Transfer.RING_COLUMN]
                    + k * task[Transfer.RING_ROW]
                )
                there = (
                    store
                    + i * task[Transfer.STORE_PLANE]
                    + j * task[Transfer.STORE_COLUMN]
                    + k * task[Transfer.STORE_ROW]
                )
                if task[Transfer.OUTWARD]:
                    here, there = there, here
                for word in range(run >> 3):
                    at(here)[word] = at(there)[word]
                if run & 7:
                    move_bytes(here + (run & ~7), there + (run & ~7), run & 7)


def communicate(me: Table, channel: Table) -> None:
    """Start an exchange, or finish the one that is awaited. The first thread alone calls MPI."""
    team, is_late = at(me[Member.TEAM]), me[Member.AWAITED] != 0
    order = at(channel[Channel.LATE_ORDERS if is_late else Channel.ORDERS])
    while me[Member.NUMBER] == 0 and order[Order.KIND] != Order.END:
        kind, other, count = order[Order.KIND], order[Order.OTHER], order[Order.BYTES]
        memory = channel[Channel.BUFFERS + order[Order.BUFFER]]
        planes = memory + order[Order.OFFSET]
        if kind == Order.START:
            call_c(channel[Channel.START], (other,))
        elif kind == Order.WAIT:
            # Giving way between tests keeps this tolerable with more ranks than cores.
            flag, status, tests = past(channel, Channel.FLAG), past(channel, Channel.STATUS), 0
            flag[0] = 0
            while not (
                call_c(channel[Channel.TEST], (other, address_of(flag), address_of(status))) or flag[0]
            ):
                tests += 1
                if tests > 50:
                    call_c(team[Team.YIELD], ())
        elif not memory:  # No branch has yet given this name an array.
            pass
        elif kind == Order.PACK:
            move_bytes(other, planes, count)
        elif kind == Order.UNPACK:
            move_bytes(planes, other, count)
        else:
            ours, theirs = grid(uint8, planes, (1,)), grid(uint8, other, (1,))
            for k in range(count):
                ours[k] = uint8(ours[k] | theirs[k])
        order = past(order, Order.CELLS)
    barrier(team)
    me[Member.AWAITED] = address_of(channel) if channel[Channel.LATE_ORDERS] and not is_late else 0
