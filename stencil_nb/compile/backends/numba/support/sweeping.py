"""The native code that follows a plan, as `schedule/cpu/jobs.py` describes.

It is the same for every program, and is compiled once.
"""

from stencil_nb.compile.backends.numba.llvm.primitives import (
    Table,
    address_of,
    at,
    call,
    int64,
    move_bytes,
    past,
    tell,
    vectors,
)
from stencil_nb.compile.backends.numba.support.barriers import (
    barrier,
    is_abandoned,
    keep_tally,
    latch_request,
    spin,
)
from stencil_nb.compile.backends.numba.support.table_layout import (
    Channel,
    Job,
    Launch,
    Member,
    Part,
    Record,
    Share,
    SplitTile,
    Sweep,
    Team,
    Transfer,
)


def submit(me: Table, launch_address: int64) -> None:
    """Queue the staged record. With no launch: run what is queued, and pass a barrier."""
    team, launch = at(me[Member.TEAM]), at(launch_address)
    group, index = (launch[Launch.GROUP], launch[Launch.INDEX]) if launch_address else (0, 0)
    if not group or (
        me[Member.GROUP] and (me[Member.GROUP] != group or not (index or at(group)[Sweep.IS_BLOCKED]))
    ):
        if me[Member.ITERATION] or me[Member.NEXT]:
            call(team[Team.SWEEP], me)
        barrier(team)
        me[Member.AGREED], me[Member.IDLE] = max(me[Member.AGREED], team[Team.LATCHED]), 0
    if team[Team.CLOCK] and not me[Member.NUMBER]:
        keep_tally(team, me[Member.GROUP], group)
    me[Member.GROUP] = group
    if not group:
        if me[Member.AWAITED]:
            call(at(me[Member.AWAITED])[Channel.ROUTINE], me, at(me[Member.AWAITED]))
        return
    depth, kernels = at(group)[Sweep.DEPTH], at(group)[Sweep.KERNELS]
    if index < me[Member.NEXT]:
        me[Member.ITERATION] += 1
        if me[Member.ITERATION] == depth:
            call(team[Team.SWEEP], me)
    queued = 1 + me[Member.ITERATION] * kernels + index
    record = past(me, Member.STAGED + queued * team[Team.RECORD_CELLS])
    for position in range(launch[Launch.CELLS]):
        record[position] = me[Member.STAGED + position]
    me[Member.NEXT] = index + 1
    if kernels == 1 and not team[Team.CLOCK]:
        me[Member.REPEATED], me[Member.UNTIL] = launch_address, depth - 2
        me[Member.FREE] = (queued + 1) * team[Team.RECORD_CELLS]
    if index + 1 == kernels and me[Member.ITERATION] + 1 == depth:
        call(team[Team.SWEEP], me)


def sweep(me: Table) -> None:
    """This thread's share of all that is queued."""
    team, group = at(me[Member.TEAM]), at(me[Member.GROUP])
    share = at(group[Sweep.THREADS + me[Member.NUMBER]])
    live, part = at(team[Team.SCRATCH] + share[Share.LIVE]), at(team[Team.SCRATCH] + share[Share.PART])
    split_tile = past(share, Share.NEIGHBOURS + 1 + share[Share.NEIGHBOURS])
    for phase in range(group[Sweep.PHASES]):
        if me[Member.AWAITED] and phase == group[Sweep.INTERIOR_PHASES]:
            call(at(me[Member.AWAITED])[Channel.ROUTINE], me, at(me[Member.AWAITED]))
        for k in range(share[Share.NEIGHBOURS]):
            other = past(at(team[Team.MEMBERS]), share[Share.NEIGHBOURS + 1 + k] * team[Team.MEMBER_CELLS])
            spin(team, other, Member.PHASES, me[Member.PHASES])
        split_tile_count, split_tile = split_tile[0], past(split_tile, 1)
        for _ in range(split_tile_count):
            tile_start = split_tile[SplitTile.FIRST_TILED]
            if split_tile[SplitTile.IS_WHOLE]:
                call_whole_jobs(me, split_tile)
                tile_start = split_tile[SplitTile.END_TILED]
            while tile_start < split_tile[SplitTile.END_TILED]:
                # The jobs that were launched and have work in this tile, each with its columns.
                job, count = past(split_tile, SplitTile.HEAD), 0
                for _ in range(split_tile[SplitTile.JOBS]):
                    left, slope = tile_start - job[Job.READY_TILED], job[Job.SLOPE_TILED]
                    right = left + job[Job.COLUMNS]
                    if slope > 1:
                        left, right = -(-left // slope), -(-right // slope)
                    left, right = max(left, job[Job.LOW_TILED]), min(right, job[Job.HIGH_TILED])
                    if left < right and me[job[Job.RECORD]] >= job[Job.STATE]:
                        live[count], live[count + 1], live[count + 2] = address_of(job), left, right
                        count += 3
                    job = past(job, job[Job.CELLS])
                part[Part.WAVEFRONT], wavefront = tile_start, split_tile[SplitTile.FIRST]
                while wavefront < split_tile[SplitTile.END]:
                    k = 0
                    while k < count:
                        job = at(live[k])
                        start, slope = wavefront - job[Job.READY], job[Job.SLOPE]
                        stop = start + split_tile[SplitTile.CHUNK]
                        if slope > 1:
                            start, stop = -(-start // slope), -(-stop // slope)
                        start, stop = max(start, job[Job.LOW]), min(stop, job[Job.HIGH])
                        while start < stop:
                            # A sweep of several iterations is short, and must not be left part way.
                            if group[Sweep.IS_ONE_ITERATION] and is_abandoned(team):
                                team[Team.TORN] = 1
                                break
                            end, tail = min(stop, start + job[Job.MOST_PLANES]), past(job, Job.HEAD)
                            for ring in range(job[Job.RINGS]):  # Stop where a ring comes round.
                                slot, planes = slope * start + tail[0], tail[1]
                                if slot >= planes:
                                    slot %= planes
                                part[Part.SLOTS + ring] = slot - slope * start
                                room = planes - slot
                                end = min(end, start + (room if slope == 1 else -(-room // slope)))
                                tail = past(tail, 2)
                            part[Part.START], part[Part.STOP] = start, end
                            part[Part.LEFT], part[Part.RIGHT] = live[k + 1], live[k + 2]
                            record = past(me, job[Job.RECORD])
                            if job[Job.FUNCTION]:
                                call(job[Job.FUNCTION], tail, at(job[Job.SIZES]), part, record)
                            else:
                                call(team[Team.COPY], team, tail, part, record)
                            start = end
                        k += 3
                    wavefront += split_tile[SplitTile.CHUNK]
                tile_start += split_tile[SplitTile.TILE]
            split_tile = past(split_tile, split_tile[SplitTile.CELLS])
        tell(me, Member.PHASES, me[Member.PHASES] + 1)
    for k in range(1, 1 + group[Sweep.DEPTH] * group[Sweep.KERNELS]):
        me[Member.STAGED + k * team[Team.RECORD_CELLS] + Record.STATE] = 0
    me[Member.ITERATION] = me[Member.NEXT] = me[Member.IDLE] = me[Member.REPEATED] = 0
    if team[Team.THREADS] > 1 and group[Sweep.IS_BLOCKED]:
        # No thread is more sweeps ahead of another than there are threads.
        me[Member.SWEEPS] += 1
        latch = past(at(team[Team.LATCHES]), me[Member.SWEEPS] % (2 * team[Team.THREADS]))
        me[Member.AGREED] = max(me[Member.AGREED], latch_request(team, latch, me[Member.SWEEPS]))


def call_whole_jobs(me: Table, split_tile: Table) -> None:
    """On a small grid, where working out each job's part would take as long as the job."""
    job = past(split_tile, SplitTile.HEAD)
    for _ in range(split_tile[SplitTile.JOBS]):
        record = past(me, job[Job.RECORD])
        if record[Record.STATE] >= job[Job.STATE]:
            call(job[Job.FUNCTION], job, at(job[Job.SIZES]), past(job, Job.LOW), record)
        job = past(job, job[Job.CELLS])


def copy(team: Table, task: Table, part: Table, record: Table) -> None:
    """Between a ring and another store."""
    start, left, wavefront = part[Part.START], part[Part.LEFT], part[Part.WAVEFRONT]
    ring = team[Team.SCRATCH] + task[Transfer.RING] + (start + part[Part.SLOTS]) * task[Transfer.RING_PLANE]
    ring += (left - wavefront) * task[Transfer.RING_COLUMN]
    store = record[task[Transfer.WHOLE]] if task[Transfer.WHOLE] else team[Team.SCRATCH]
    store += task[Transfer.STORE] + start * task[Transfer.STORE_PLANE]
    store += left * task[Transfer.STORE_COLUMN] - wavefront * task[Transfer.STORE_WAVEFRONT]
    planes, columns, run = part[Part.STOP] - start, part[Part.RIGHT] - left, task[Transfer.RUN]
    if run == task[Transfer.RING_COLUMN] == task[Transfer.STORE_COLUMN]:
        run, columns = run * columns, 1
    if run == task[Transfer.RING_PLANE] == task[Transfer.STORE_PLANE]:
        run, planes = run * planes, 1
    for i in range(planes):
        for j in range(columns):
            for k in range(task[Transfer.ROWS]):
                here = ring + i * task[Transfer.RING_PLANE] + j * task[Transfer.RING_COLUMN]
                there = store + i * task[Transfer.STORE_PLANE] + j * task[Transfer.STORE_COLUMN]
                here, there = here + k * task[Transfer.RING_ROW], there + k * task[Transfer.STORE_ROW]
                if task[Transfer.OUTWARD]:
                    here, there = there, here
                for word in vectors(run >> 3):
                    at(here)[word] = at(there)[word]
                if run & 7:
                    move_bytes(here + (run & ~7), there + (run & ~7), run & 7)
