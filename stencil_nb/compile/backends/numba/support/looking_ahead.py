"""What a driver needs to run ahead of a test: a forecast of where the loop ends, and a way to forget flags.

The forecast uses only integers, so it raises no floating-point flag of its own.
"""

from stencil_nb.compile.backends.numba.llvm.primitives import Table, at, call_c, int64, past, write
from stencil_nb.compile.backends.numba.support.table_layout import Member, Team


def magnitude(me: Table, number: float) -> int64:
    """About 2**50 times its log to base 2, plus a constant: its bits, and a parabola for the mantissa."""
    write(past(me, Member.OPERANDS), (number,))
    bits = (me[Member.OPERANDS] >> 2) & 0x1FFFFFFFFFFFFFFF
    mantissa = (bits >> 25) & 0x1FFFFFF
    return bits + (mantissa * (0x2000000 - mantissa) * 11 >> 5)


def trips_until_closed(gap: int64, before: int64, apart: int64) -> int64:
    """How many iterations a gap is likely to last, if it was `before` so many ago. -1 if it is not closing.

    A residual falls ever more slowly as a rule, so this comes short, and the loop seldom has to go back.
    """
    pace, trips = (before - gap) // max(apart, 1), -1
    if (pace > 0 and gap >= 0) or (pace < 0 and gap <= 0):
        trips = max(gap // pace - (gap // pace >> 4) - 1, 0)
    return trips


def raised_flags(me: Table) -> int64:
    """This thread's floating-point exception flags."""
    return int64(call_c(at(me[Member.TEAM])[Team.READ_FLAGS], 0x3F))


def forget_flags_but(me: Table, flags: int64) -> None:
    call_c(at(me[Member.TEAM])[Team.CLEAR_FLAGS], 0x3F & ~flags)
