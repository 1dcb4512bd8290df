"""A decline names the call as the user wrote it, though the code that declines does not know that name."""

import pytest
from support.passes import captured

from stencil_nb.compile.errors import Decline


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("x = u.flags", ".flags of an array has no compiled form"),
        ("x = u.flags.owndata()", ".flags of an array has no compiled form"),
        ("log.append(1)", "adding to log compiles only in a loop that compiles whole"),
        ("x = np.roll(2.0, 1)", "np.roll is given a value of type float, not an array"),
        ("x = u.sum(out=v)", "u.sum is given a computed float64, not an array"),
        ("x = np.sum(u, initial=1)", "np.sum is given arguments that have no compiled form"),
        ("x = np.roll(u)", "np.roll with these arguments has no compiled form"),
        ("x = np.abs(np.roll(2.0, 1))", "np.roll is given a value of type float, not an array"),
    ],
)
def test_the_reason(cell, reason):
    with pytest.raises(Decline) as raised:
        captured(cell, log=[])
    assert raised.value.reason == reason
