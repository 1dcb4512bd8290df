"""Whether the edges that an update leaves alone have to be copied to its other buffer."""

from dataclasses import replace

import pytest
from support.passes import after, assert_listing, optimised

from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.boundary_copies import Edges
from stencil_nb.compile.passes.lowering.double_buffering import edge_copies
from stencil_nb.compile.passes.lowering.rejoin import rejoin_updates


def update_in(step):
    body = after(rejoin_updates, optimised(f"for n in range(5): {step}")).loop.body
    return next(s for s in body if walk.shape_of(s) == (6,)), body


@pytest.mark.parametrize(
    ("step", "is_steady"),
    [
        pytest.param("u[1:-1] += u[2:]", True, id="nothing else writes"),
        pytest.param("u[1:-1] += u[2:]; u[3] += 1", True, id="a write inside"),
        pytest.param("u[1:-1] += u[2:]; u[0] = u[1]", True, id="an edge is set anew"),
        pytest.param("u[1:-1] += u[2:]; u[0] += 1", False, id="an edge builds on its old value"),
        pytest.param("u[1:-1] += u[2:]; v[0] = u[0]; u[0] = n", False, id="an edge is read first"),
        pytest.param("u[0] = n; u[1:-1] += u[2:]", False, id="an edge is set before the update"),
    ],
)
def test_steady_edges(step, is_steady):
    update, body = update_in(step)
    assert Edges(body).are_steady(update) == is_steady


def test_the_copies_cover_each_edge_and_corner_once():
    program = optimised("grid[1:-1, 1:] = 0")
    (update,) = program.body
    other = replace(update.target.buffer, name="other")
    assert_listing(
        replace(program, body=(update, *edge_copies(update, other))),
        """
        over [4, 7]: grid[i0 + 1, i1 + 1] = 0.0
        over [1, 8]: other[i0, i1] = grid[i0, i1]
        over [1, 8]: other[i0 + 5, i1] = grid[i0 + 5, i1]
        over [4, 1]: other[i0 + 1, i1] = grid[i0 + 1, i1]
        output
        """,
    )
