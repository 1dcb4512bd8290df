"""Only what a cell needs goes to the card, only what it wrote comes back, and all through pinned buffers."""

import importlib
import random
import threading

import numpy as np
import pytest
from support.oracle import prepare, usable

import stencil_nb
from stencil_nb.compile import boxes
from stencil_nb.compile.backends.cuda import availability
from stencil_nb.compile.backends.mirrors import BLANK

SETUP = """
rng = np.random.default_rng(0)
u, v, f = rng.random((40, 600)), rng.random((40, 600)), np.asfortranarray(rng.random((600, 40)))
log, points, solid = np.full((50, 600), np.nan), rng.random((8000, 3)), rng.random((6, 9, 600))
"""
ALL, ROW = 40 * 600, 600


@pytest.fixture
def target():
    return "cupy"


def has_moved(fake, up, down):
    """So many elements, and besides them at most a launch's table of sizes."""
    return 0 <= fake.log["up"] - 8 * up < 400 and fake.log["down"] == 8 * down


@pytest.mark.parametrize(
    ("cell", "up", "down"),
    [
        ("u += v", 2 * ALL, ALL),
        ("v[:] = 2 * u", ALL, ALL),
        ("np.multiply(u, 2, out=v); v += 1", ALL, ALL),
        ("v[1:-1] = u[2:]; v[0] = v[1]; v[-1] = 0; u += v", ALL, 2 * ALL),
        ("v[1:-1] = u[2:]; v[0] += 1; u += v", 2 * ALL, 2 * ALL),
        ("v[1:-1, 1:-1] = u[2:, 2:]; u[1:-1, 1:-1] += v[1:-1, 1:-1]", ALL, ALL + 38 * 598),
        ("v[:] = 2 * u; u, v = v, u", ALL, 2 * ALL),
        ("for k in range(20): u += 1; v[:] = u", ALL, 2 * ALL),
        ("v[::2] = u[1::2]", 2 * ALL, ALL),
        ("v[u > 0.5] = 0", 2 * ALL, ALL),
        ("if n > 5: v[:] = u", 2 * ALL, ALL),
        ("u[3:5, 100:200] += v[0, :100]", 300, 200),
        ("u[0] += v.max(axis=0) + u[-1]", 2 * ALL, ROW),
        ("f[:, 7] *= 2", ROW, ROW),
        ("solid[1:3, 2:5, 10:110] *= 2", 600, 600),
        ("points[:, 0] += 1", 24_000, 24_000),
        ("u[0] += 1; log[n + 2] = u[0]", ROW, ROW + 3 * ROW),
        ("u[0] += 1; log[:, n] = u[0, :50]", ROW, ROW + 3 * 50),
    ],
)
def test_elements_moved(fake, matches_numpy, cell, up, down):
    matches_numpy("for n in range(3):\n    " + cell.replace("; ", "\n    "), SETUP)
    assert has_moved(fake, up, down)


def test_later_code_uploads_only_what_is_missing(fake, matches_numpy):
    cell = "for n in range(3): u[3:5, 100:200] += 1\nfor n in range(3): v[0, 0] = u.max()"
    matches_numpy(cell, SETUP)
    assert has_moved(fake, ALL, 201)


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("store", ["v[:] = u + n", "log[n] = u[0]"])
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.sampled(2)
def test_an_array_that_was_not_uploaded_survives_an_error(matches_numpy, step, store, is_first):
    lines = [store, "assert u[0, 0] < limit"][:: 1 if is_first else -1]
    cell = "for n in range(9):\n    " + "\n    ".join([*lines, "u += 1"])
    matches_numpy(cell, SETUP, limit=step, raises="AssertionError", target=usable("cupy:emulated"))


@pytest.mark.parametrize("loop", ["for n in range(30, 20, -1):", "for n in range(40):"])
def test_rows_that_no_iteration_reaches_are_kept(matches_numpy, loop):
    cell = f"{loop}\n    u[0] += 1\n    log[n] = u[0]\n    if u[0, 0] > 6: break"
    matches_numpy(cell, SETUP, target=usable("cupy:emulated"))


def test_a_step_that_is_stopped_inside_keeps_what_it_has_stored(monkeypatch):
    lines = ["v[:] = u", "log[n] = u[0]", "u[:] = 0", "while u[0, 0] < 1: u[1] += 1", "f[:] = 1"]
    cell = "for n in range(3):\n    " + "\n    ".join(lines)
    namespace = prepare(SETUP)
    before = prepare(SETUP)
    monkeypatch.setattr("stencil_nb.runtime.launch.stepping._StalenessMonitor.wants_a_fresh_start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        stencil_nb.run(cell, namespace, usable("cupy:emulated"), strict=True)
    assert (namespace["v"] == before["u"]).all() and not namespace["u"][0].any()
    assert (namespace["log"][0] == before["u"][0]).all() and np.isnan(namespace["log"][1:]).all()
    assert (namespace["f"] == before["f"]).all()


def interrupt(monitor):
    monitor._session.interrupts.pending = 2


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    """With buffers so small that a test's arrays take many."""
    if request.param == "fake":
        request.getfixturevalue("fake")
    usable("cupy")
    staging = importlib.import_module("stencil_nb.compile.backends.cuda.devices.staging")
    monkeypatch.setattr(staging, "BUFFER_BYTES", 1000)
    monkeypatch.setattr(staging, "usable_cores", lambda: 8)
    return type(availability.hardware(""))(0)


@pytest.mark.parametrize("shape", [(), (0, 3), (5000,), (3, 700), (300, 7), (7, 1, 30), (5, 6, 7, 8)])
@pytest.mark.parametrize("dtype", ["int8", "complex128"])
def test_any_box_of_any_array_goes_up_and_down(card, shape, dtype):
    rng = np.random.default_rng(0)
    for _ in range(12):
        sides = (sorted(rng.integers(0, n + 1, 2)) if rng.random() < 0.6 else (0, n) for n in shape)
        box = tuple(range(*side) for side in sides)
        array = np.asarray(rng.integers(1, 100, shape[::-1]), dtype).T
        blank = np.full(array.nbytes, BLANK, np.uint8).view(dtype).reshape(shape)
        want, whole, part = (blank.copy() for _ in range(3))
        want[boxes.key(box)] = array[boxes.key(box)]
        data = card.blank(array.nbytes)
        card.upload_box(data, array, box)
        card.download(data, whole)
        card.download_box(card.upload(array), part, box)
        assert (whole == want).all() and (part == want).all()


@pytest.mark.parametrize("card", ["fake"], indirect=True)
def test_pinned_memory_is_bounded_and_a_failed_transfer_spoils_no_later_one(card, fake, monkeypatch):
    array, back = np.arange(20_000.0), np.empty(20_000)

    def fail(action):
        if fake.log["up"] > 50_000:
            raise RuntimeError("the bus has failed")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="the bus"):
        patch.setattr(fake, "before", fail)
        card.upload(array)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: fail("start"))
    card.download(card.upload(array), back)
    assert (back == array).all() and fake.log["pinned"] == 4 * 2 * 1000


def random_cell(rng):
    def pair():
        """Two views of one shape."""
        lengths = [rng.choice([n, n, n - 2, 2, None]) for n in (6, 7)]

        def side(length, n):
            start = rng.randrange(n + 1 - (length or 1))
            return f"{start}:{start + length}" if length else rng.choice([str(start), "n", "n + 1"])

        return [f"{rng.choice('abcd')}[{side(lengths[0], 6)}, {side(lengths[1], 7)}]" for _ in range(2)]

    def line():
        target, source = pair()
        stores = [f"{target} = {source} + 1", f"{target} = n", f"{target} += {source}"]
        rare = [f"if a[2, 2] > 1: {stores[0]}", "a, b = b, a", "assert c[1, 1] < 3", "if d[0, 0] > 2: break"]
        return rng.choice([*stores * 3, *rare, "print(*[], end='')", f"for k in range(2): {stores[2]}"])

    loops = (["for n in range(4):", *(f"    {line()}" for _ in range(rng.randint(1, 4)))] for _ in range(2))
    return "\n".join(line for loop in loops for line in loop)


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.sampled(30)
def test_random_slices(matches_numpy, monkeypatch, seed):
    monkeypatch.setattr(boxes, "SHORT_ROW", seed % 2 * 16)
    setup = "a, b, c, d = (np.array(x, order=o) for x, o in zip(rng.random((4, 6, 7)), 'CCCF'))"
    options = {"raises": ..., "strict": False, "target": usable("cupy:emulated")}
    matches_numpy(random_cell(random.Random(seed)), setup, rng=np.random.default_rng(0), **options)
