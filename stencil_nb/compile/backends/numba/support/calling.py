"""The native code that makes a `Call`. It is the same for every program, and is compiled once."""

from stencil_nb.compile.backends.numba.llvm.primitives import (
    Table,
    address_of,
    at,
    call,
    call_c,
    past,
    tell,
    watch,
)
from stencil_nb.compile.backends.numba.support.barriers import flush, wait
from stencil_nb.compile.backends.numba.support.table_layout import (
    Batch,
    Member,
    Outcome,
    Patience,
    Site,
    Team,
)


def make_call(me: Table, site: Table) -> None:
    """The threads share the rows of one of NumPy's transforms. Any other call is the first thread's."""
    team = at(me[Member.TEAM])
    if site[Site.LOOP]:
        flush(me)
        batch = past(site, Site.BATCHES + me[Member.NUMBER] * Batch.CELLS)
        for k in range(batch[Batch.REPEATS]):
            me[Member.POINTERS] = me[Member.OPERANDS + 1] + batch[Batch.SOURCE] + k * site[Site.SOURCE_STEP]
            me[Member.POINTERS + 1] = address_of(past(site, Site.FACTOR))
            me[Member.POINTERS + 2] = me[Member.OPERANDS] + batch[Batch.TARGET] + k * site[Site.TARGET_STEP]
            pointers, dimensions = past(me, Member.POINTERS), past(batch, Batch.DIMENSIONS)
            call(site[Site.LOOP], pointers, dimensions, past(site, Site.STEPS), at(site[Site.DATA]))
    else:
        finished, spins = watch(team, Team.CALLS) + 1, 0
        wait(me)
        if me[Member.NUMBER] == 0:
            team[Team.OUTCOME] = Outcome.STOPPED
            if not team[Team.TORN]:
                call(team[Team.PYTHON], site[Site.NUMBER])
            tell(team, Team.CALLS, finished)
        while watch(team, Team.CALLS) < finished:  # The library's own threads may want these cores.
            spins += 1
            if spins > Patience.SPINS + Patience.YIELDS:
                call_c(team[Team.SLEEP], team[Team.NAP])
            elif spins > Patience.SPINS:
                call_c(team[Team.YIELD])
    wait(me)
