"""Each whole overwrite of a temporary gets a buffer of its own."""

import pytest
from support.passes import after, ahead_of, assert_listing, assert_unchanged

from stencil_nb.compile.passes.rename_temporaries import rename_temporaries


def test_the_last_version_keeps_the_buffer():
    program = ahead_of("rename_temporaries", "t = u * v; t += w")
    assert_listing(
        program,
        """
        allocate t: float64[8]
        over [8]: t[i0] = (u[i0] * v[i0])
        over [8]: t[i0] = (t[i0] + w[i0])
        output t
        """,
    )
    assert_listing(
        after(rename_temporaries, program),
        """
        allocate t: float64[8]
        over [8]: t[i0] = (u[i0] * v[i0])
        allocate t_2: float64[8]
        over [8]: t_2[i0] = (t[i0] + w[i0])
        output t_2
        """,
    )


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("t = u * v; t[1:] += w[1:]", id="a part is overwritten"),
        pytest.param("u *= v; u += w", id="the user's own array"),
        pytest.param("t = u * v\nif w[0]: t[0] = 0\nt += w", id="a branch uses it"),
    ],
)
def test_what_is_not_renamed(cell):
    assert_unchanged(rename_temporaries, ahead_of("rename_temporaries", cell))
