"""Domain decomposition. The ranks are threads here, and `test_mpi.py` has real ones."""

import random
from functools import partial

import pytest
from support import reference_ranks
from support.generators.rebinding import rebinding_cell
from support.generators.time_loops import Sweeps
from support.oracle import assert_matches, prepare
from support.random_programs import check as check_program
from support.random_programs import seeds, small_shape

import stencil_nb
from stencil_nb.compile.distribute.exchange_plan import AllReducePlan, ExchangePlan
from stencil_nb.compile.distribute.intervals import Footprint, IntervalSet
from stencil_nb.runtime.dispatch import builds

GRID = "u = np.arange(96.0 * 70).reshape(96, 70) % 13; v = u[::-1].copy()"
SMOOTH = "u[1:-1] = u[2:] + u[:-2]"


@pytest.fixture
def on_ranks(monkeypatch, fresh_sites):
    def use(ranks):
        backend = reference_ranks.Backend(ranks)
        monkeypatch.setattr(builds, "load_backend", lambda target: backend)
        return backend

    return use


@pytest.fixture
def cut(on_ranks):
    """The ranks' programs for a loop, once it has been seen to give NumPy's result."""

    def programs(*body, setup=GRID, ranks=4, halo=1):
        backend, cell = on_ranks(ranks), "\n    ".join(["for n in range(9):", *body])
        assert_matches(cell, partial(prepare, setup), schedule=f"halo={halo}")
        assert not backend.refusals
        return backend.machines[0].programs

    return programs


def received(program):
    plans = [message for message in program.messages.values() if isinstance(message, ExchangePlan)]
    return [(p.buffer.name, p.peer, p.planes) for plan in plans for p in plan.receives]


def allreduces(program):
    return sum(isinstance(message, AllReducePlan) for message in program.messages.values())


def test_a_rank_holds_its_share_and_hears_only_from_its_neighbours(cut):
    second = cut(SMOOTH)[1]
    assert [buffer.shape for buffer in second.buffers.values()] == [(26, 70)]
    assert received(second) == [("u", 0, range(23, 24)), ("u", 2, range(48, 49))]
    assert not allreduces(second)


def test_a_halo_is_as_wide_as_the_reads_on_its_own_side(cut):
    assert received(cut("u[3:] -= u[:-3]")[1]) == [("u", 0, range(21, 24))]


def test_a_deep_halo_lasts_that_many_iterations(cut):
    second = cut(SMOOTH, halo=4)[1]
    assert received(second) == [("u", 0, range(20, 24)), ("u", 2, range(48, 52))]
    assert second.program.loop.refresh.iterations == 4


def test_the_second_array_of_a_swap_and_coefficients_are_not_exchanged(cut):
    body = "v[1:-1, 1:-1] = u[2:, 1:-1] + k[:-2, 1:-1] * u[:-2, 1:-1]", "u, v = v, u"
    assert {name for name, *_ in received(cut(*body, setup=f"{GRID}; k = u % 2", halo=3)[1])} == {"u"}


def test_a_periodic_halo_lies_beside_its_slab(cut):
    first = cut("v[:] = np.roll(u, 1, 0) - np.roll(u, -1, 0)", "u, v = v, u", halo=2)[0]
    assert received(first) == [("u", 1, range(24, 26)), ("u", 3, range(94, 96))]
    assert [statement.shape for statement in first.program.loop.body if hasattr(statement, "shape")] == [
        (26, 70)
    ]


def test_point_sources_need_no_allreduce_and_receivers_one(cut):
    setup = f"{GRID}; i, j, heard = np.array([3, 50, 95]), np.array([4, 5, 6]), np.zeros((9, 3))"
    sources = SMOOTH, "u[i, j] += n", "u[10 * n, 3] -= 1", "u[47, 8] = 2"
    assert not allreduces(cut(*sources, setup=setup, halo=3)[1])
    assert allreduces(cut(*sources, "heard[n] = u[i, j]", setup=setup, halo=3)[1]) == 1


@pytest.mark.parametrize("halo", [1, 3])
@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("np.add.at(u, (i, j), n)", 0),
        ("for k in range(4): u[i[k], j[k]] = k", 0),
        ("for k in range(4): u[i[k], j[k]] += u[i[k] - 1, 2]", 2),
    ],
)
def test_a_loop_over_a_few_points(cut, line, count, halo):
    setup = f"{GRID}; i, j = np.array([3, 48, 48, -1]), np.array([4, 5, 5, 6])"
    assert allreduces(cut(SMOOTH, line, setup=setup, halo=halo)[1]) == count


@pytest.mark.parametrize("ranks", [1, 3, 7])
@pytest.mark.parametrize(
    "line",
    [
        "total = u.sum()",
        "top = u[5].max() + u[40:].min()",
        "rows = u.sum(axis=1)",
        "columns = u.max(axis=0)",
        "u -= u.max(axis=0)",
        "u -= u.min(axis=1)[:, None]",
        "line[1:] += line[:-1] % 3; total = line.sum()",
        "if u.max() > 100: break",
    ],
)
def test_reductions(cut, line, ranks):
    cut(SMOOTH, line, setup=f"{GRID}; line = np.arange(9001.0)", ranks=ranks, halo=2)


@pytest.mark.parametrize(
    ("name", "line", "has_allreduce"),
    [
        ("without_short_cuts", "total = u.sum()", False),
        ("insert_collectives", "total = u.sum()", True),
        ("insert_collectives", "u[:70] += u[:70].T; total = u.sum()", False),  # It cannot be distributed.
    ],
)
def test_the_ir_after_each_pass_can_be_listed(name, line, has_allreduce):
    report = stencil_nb.run(f"for n in range(2): u += 1; {line}", prepare(GRID), "numpy")
    listing = report.source(f"ir:mpi.{name}")
    assert "reduce add" in listing
    assert ("allreduce partial" in listing) == has_allreduce


def largest_share(programs, name):
    layouts = (
        layout for program in programs for buffer, layout in program.layouts.items() if buffer.name == name
    )
    return max(layout.size / layout.length for layout in layouts)


@pytest.mark.parametrize(
    "line",
    [
        "total = ((np.roll(line, -1) - line) ** 2).sum()",
        "top = (np.roll(line, 70) - np.roll(line, -3)).max()",
    ],
)
def test_a_reduction_over_a_periodic_line_needs_only_halos(cut, line):
    programs = cut("line += np.roll(line, 1) % 3", line, setup="line = np.arange(9001.0) % 17")
    assert largest_share(programs, "line") < 0.3


@pytest.mark.parametrize(
    "lines",
    [
        ("x[:] = u.max(axis=1)", "u += x % 5"),
        ("x[:] = u[:, 5]", "u[7] = x"),
        ("y = u.max(axis=1)", "x[1:] += y[:-1]", "u -= x"),
        ("y = (u * x).sum(axis=1) % 7", "x[:] = (u * y).sum(axis=1) % 7"),
    ],
)
def test_a_column_that_every_row_reads_is_replicated(cut, lines):
    setup = "u = np.arange(96.0 * 96).reshape(96, 96) % 13; x = u[3].copy()"
    assert largest_share(cut(SMOOTH, *lines, setup=setup), "u") < 0.3


def test_arrays_in_another_order_follow_the_first(cut):
    programs = cut("u[1:] += v[:-1]", setup=f"{GRID}; v = np.asfortranarray(v)")
    assert {buffer.shape for buffer in programs[1].buffers.values()} == {(24, 70), (25, 70)}


def test_a_recurrence_down_the_rows_is_split_by_columns(cut):
    programs = cut("for i in range(1, 96): u[i] = (u[i] + u[i - 1]) % 7")
    assert [buffer.shape for buffer in programs[1].buffers.values()] == [(96, 18)]
    assert not received(programs[1])


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("u[:70] += v[:70].T; v += u", "line 1 reads across the slabs of"),
        ("np.add.at(u, (u[:, 3:].astype(int), 0), 1)", "line 1 goes through u in order"),
        ("v[:] = u[(u % 9).astype(int), np.arange(70)]", "line 1 reads many elements that every rank"),
        (
            "for n in range(2):\n u += 1\n for i in range(1, 96): u[i, 3] += u[i - 1, 3]",
            "line 3 goes through u in order",
        ),
    ],
)
def test_what_cannot_be_distributed_says_why(on_ranks, cell, reason):
    backend = on_ranks(2)
    assert_matches(cell, partial(prepare, GRID))
    assert reason in backend.refusals[0]


@pytest.mark.parametrize("seed", range(40))
def test_footprints_against_counting(seed):
    rng = random.Random(seed)
    stride, low, period = rng.choice([-2, -1, 1, 2, 3]), rng.randint(0, 30), rng.choice([None, 11])
    high = low + (0 if period else rng.randint(0, 2))
    footprint, start = Footprint(stride, low, high, period), rng.randint(0, 12)
    wanted = range(start, start + rng.randint(1, 5))
    touched = [
        {(stride * i + k) % period if period else stride * i + k for k in range(low, high + 1)}
        for i in range(14)
    ]
    rows = footprint.preimage(IntervalSet.of(wanted), 14)
    assert [i for run in rows.ranges for i in run] == [
        i for i in range(14) if touched[i].intersection(wanted)
    ]
    image = {plane for run in footprint.image(rows).ranges for plane in run}
    assert all(touched[i] <= image for run in rows.ranges for i in run)


def drawn(seed, on_ranks):
    rng = random.Random(seed)
    on_ranks(rng.choice([2, 2, 3, 5, 8]))
    return rng, f"halo={rng.choice([1, 2, 3, 4, 'auto'])}"


@pytest.mark.parametrize("seed", seeds(range(50), range(50, 1500)))
@pytest.mark.sampled(2)
def test_random_programs(seed, on_ranks):
    check_program(seed, small_shape(seed), schedule=drawn(seed, on_ranks)[1])


@pytest.mark.parametrize("seed", seeds(range(40), range(40, 500)))
@pytest.mark.sampled(2)
def test_random_time_loops(seed, on_ranks):
    program, (rng, schedule) = Sweeps(seed), drawn(seed, on_ranks)
    assert_matches(program.cell, partial(prepare, program.setup(rng)), schedule=schedule)


@pytest.mark.parametrize("seed", seeds(range(30), range(30, 400)))
def test_random_names_and_memory(seed, on_ranks):
    setup = "a, b, c = (np.arange(27) * k % 5 for k in (1, 2, 3))"
    assert_matches(rebinding_cell(seed), partial(prepare, setup), schedule=drawn(seed, on_ranks)[1])
