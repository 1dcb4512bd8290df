"""What passes through the controller: arrays in pieces, and of a live frame only its points."""

import os
import signal
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from support.oracle import assert_matches

from stencil_nb.compile.backends.mpi.notebook import cluster, link, server
from stencil_nb.compile.distribute.distribution import REPLICATED, Distribution
from stencil_nb.compile.errors import RankError
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.widgets.sampling.fields import sample
from stencil_nb.widgets.sampling.watch import Watch

pytestmark = [pytest.mark.xdist_group("mpi"), pytest.mark.usefixtures("ranks_end_with_the_module")]
STEPS = "for n in range(2):\n    u[1:] += u[:-1]\n    v *= u"


@pytest.mark.parametrize("shape", [(), (0, 4), (1, 90), (101,), (9, 7), (2, 5, 31)])
def test_pieces_make_up_the_array(shape, monkeypatch):
    monkeypatch.setattr(link, "_BYTES_PER_ROUND", 0)
    monkeypatch.setattr(link, "_LEAST_PIECE", 8 * 20)
    sent = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    cuts = [Distribution.in_blocks(shape, [axis], (2,)) for axis in range(len(shape)) if sent.size]
    for distribution in REPLICATED, *cuts:
        device, received = link.RankDevice(link.link_to(2), distribution), np.full(shape, -1)
        device.download(device.upload(sent), received)
        np.testing.assert_array_equal(received, sent)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_controller_never_holds_a_field():
    ranks = cluster.ranks_for(2)
    assert ranks.is_alive
    folder = Path(f"/proc/{ranks._engines._controller.pid}")

    def peak():
        return 1024 * int((folder / "status").read_text().partition("VmHWM:")[2].split()[0])

    (folder / "clear_refs").write_text("5")
    before, shape = peak(), (4096, 4096)
    assert_matches("u[1:] += u[:-1]", lambda: {"u": np.arange(4096.0**2).reshape(shape)}, target="mpi:2")
    assert peak() - before < 8 * np.prod(shape) / 4


def watch_run(text, shape, monkeypatch, at_each_frame=lambda progress: None, target="mpi:2"):
    """The last frame that was taken from the ranks, the right one, and whether any was gathered for."""
    u, v = np.random.default_rng(0).random((2, *shape))
    u.flat[-5] = np.nan
    row = np.arange(shape[-1], dtype=np.float32)
    namespace, watch = {"np": np, "u": u.copy(), "v": np.asfortranarray(v), "row": row}, Watch(text)
    ask, asked, frames = link.Link.ask, [], []
    monkeypatch.setattr(link.Link, "ask", lambda self, *given: asked.append(given[0]) or ask(self, *given))

    def observer(progress):
        at_each_frame(progress)
        asked.clear()
        watch.during_run(progress, namespace)
        frames.append(set(asked))

    observer.interval, observer.reads_variables = 0, True
    run_cell(Session(Options(target, strict=True), observer), STEPS, namespace)
    assert any(frames)
    return watch.latest, sample(text, eval(text, namespace)), any(server.download in each for each in frames)


PLANE, SOLID, LINE = (500, 401), (12, 10, 8), (5003,)


@pytest.mark.parametrize(
    ("text", "shape", "is_gathered"),
    [
        *((text, PLANE, False) for text in ("u", "v.T", "u[::-2, 3:]", "u[-1]", "u + 1j * v[:1] * row")),
        *((text, PLANE, False) for text in ("np.roll(u, -1, 0) - u[3, 3]", "np.where(u > 2, v, 0)")),
        *(
            (text, SOLID, False)
            for text in ("u", "np.hypot(u, v)[..., 2]", "u[None, 1:, 0] - v[:-1, None, 1]")
        ),
        *((text, LINE, False) for text in ("u", "(u * 1j).imag[1:]")),
        *((text, SOLID, True) for text in ("np.gradient(v)[0]", "u[[1, 2]]")),
    ],
)
def test_a_live_frame_is_taken_on_the_ranks(text, shape, is_gathered, monkeypatch):
    taken, right, was_gathered = watch_run(text, shape, monkeypatch)
    np.testing.assert_equal(vars(taken), vars(right))
    assert was_gathered == is_gathered


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        *((text, SOLID) for text in ("u.sum(axis=0)", "u.mean(axis=2)", "np.hypot(u, v).max(1)", "u.std(0)")),
        *(
            (text, SOLID)
            for text in ("np.sum(u[::-1, 1:] * row, (0, -1))", "(u > 2).sum(0)", "u[3].T.min(0)")
        ),
        *((text, PLANE) for text in ("u[:-1] - u[:-1].mean()", "(np.roll(v, 9, 0) - u).var(1)")),
        ("u[:, :1].sum(1, keepdims=True) * v", PLANE),
        ("np.sqrt((u * v).mean(axis=0))", (5, 600, 500)),
    ],
)
@pytest.mark.parametrize("target", ["mpi:2", pytest.param("mpi:3x2", marks=pytest.mark.slow)], scope="module")
def test_a_live_frame_is_reduced_on_the_ranks(text, shape, target, monkeypatch):
    taken, right, was_gathered = watch_run(text, shape, monkeypatch, target=target)
    assert not was_gathered and (taken.caption, taken.values.shape) == (right.caption, right.values.shape)
    np.testing.assert_allclose([taken.low, taken.high], [right.low, right.high], rtol=1e-13)
    np.testing.assert_allclose(taken.values, right.values, rtol=1e-6, atol=1e-12)


def test_an_error_on_one_rank_of_a_reduction_leaves_the_ranks_in_step(monkeypatch):
    def double(x):
        return 2 * x

    double.__name__ = "doubled"
    doubled = numba.vectorize(["int64(int64)"])(double).ufunc
    device, exponents = (
        link.RankDevice(link.link_to(2), Distribution.in_blocks((4, 3), [0], (2,))),
        np.ones((4, 3), int),
    )
    exponents[3, 2] = -1
    data = device.upload(exponents)
    with pytest.raises(TypeError, match="NumPy has to raise"):
        device.inspect(data, (4, 3), exponents.dtype, lambda field: (2**field + field[::-1]).sum(0))
    monkeypatch.setattr(sys.modules["__main__"], "doubled", doubled, raising=False)
    with pytest.raises(TypeError, match="NumPy has to raise"):  # The ranks cannot import this ufunc.
        device.inspect(data, (4, 3), exponents.dtype, lambda field: doubled(field).sum())
    assert device.inspect(data, (4, 3), exponents.dtype, np.sum) == 10


@pytest.mark.parametrize("text", ["u", "u + v"])
@pytest.mark.slow
def test_a_rank_that_dies_under_the_last_frame_is_an_error(text, monkeypatch):
    def kill(progress):
        if progress.is_last:
            os.kill(cluster.ranks_for(2).pids[1], signal.SIGKILL)

    with pytest.raises(RankError, match="rank 1 died"):
        watch_run(text, SOLID, monkeypatch, kill)
