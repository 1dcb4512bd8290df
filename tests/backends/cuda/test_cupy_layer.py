"""The layer that calls CuPy, and CuPy's own arrays: on a stand-in, and on a GPU where there is one."""

import ast
import functools
import importlib
from pathlib import Path

import numpy as np
import pytest
from support.oracle import usable

import stencil_nb
from stencil_nb.compile.backends.cuda import devices

SMOOTH = "for _ in range(nt):\n    u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])"
CONVERGE = """
steps = 0
while True:
    change = 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
    u[1:-1] += change
    steps += 1
    if abs(change).max() < 1e-9: break
"""
FIELD = np.random.default_rng(0).random((21, 30))


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "fake":
        return request.getfixturevalue("fake")
    usable("cupy")
    return importlib.import_module("cupy")


@pytest.fixture
def target():
    return "cupy"


def test_every_name_that_the_layer_uses_is_in_the_real_cupy():
    cupy = pytest.importorskip("cupy")
    tree = ast.parse(
        "".join(Path(devices.__file__).with_name(f"{n}.py").read_text() for n in ("gpu", "staging"))
    )
    paths = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    used = {path for path in paths if path.startswith(("cupy.", "cuda.")) and "(" not in path}
    assert len(used) > 12
    methods = (
        "Stream.begin_capture Stream.end_capture Stream.record Stream.synchronize Graph.launch Module.load"
    )
    methods += " Module.get_function Device.synchronize MemoryPointer.ptr MemoryPool.free_bytes"
    methods += " MemoryPool.free_all_blocks Event.synchronize PinnedMemoryPointer.ptr Function.ptr"
    for path in (*used, *(f"cuda.{method}" for method in methods.split())):
        functools.reduce(getattr, path.removeprefix("cupy.").split("."), cupy)
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    assert issubclass(cupy.cuda.runtime.CUDARuntimeError, RuntimeError)


@pytest.mark.parametrize("fake", ["cuda", "hip"], indirect=True)
def test_a_time_loop_is_replayed_as_a_graph_where_there_are_graphs(fake, matches_numpy):
    report = matches_numpy(SMOOTH, u=FIELD, nt=1000, schedule="depth=1")
    assert "Fake" in repr(report) and "GPU's own clock" in repr(report)
    assert 0 < report.device_seconds <= report.run_seconds and report.transfer_seconds > 0
    assert 1000 < fake.log["launches"] < 1100 if fake.cuda.runtime.is_hip else fake.log["launches"] < 200


@pytest.mark.parametrize("resident", ["on", "off"])
@pytest.mark.parametrize("outer", [False, True])
def test_a_convergence_loop_stops_on_its_step_and_seldom_waits(fake, matches_numpy, outer, resident):
    cell = "for _ in range(2):" + CONVERGE.replace("\n", "\n    ") + "u[0] += 1" if outer else CONVERGE
    expected = {"u": FIELD.copy()}
    exec(cell, expected)
    matches_numpy(cell, u=FIELD, schedule=f"resident={resident}")
    assert fake.log["waits"] < expected["steps"] / 20


def test_devices_are_chosen_by_number(fake):
    assert stencil_nb.run(SMOOTH, {"u": FIELD.copy(), "nt": 2}, "cupy:1").target == "cupy:1"
    with pytest.raises(ValueError, match="CuPy finds 2 GPUs, numbered from 0"):
        stencil_nb.run(SMOOTH, {}, "cupy:2")
    with pytest.raises(ValueError, match="on GPU 0, not 1: choose cupy:0"):
        stencil_nb.run(SMOOTH, {"u": fake.asarray(FIELD), "nt": 2}, "cupy:1")


@pytest.mark.parametrize(
    "cell",
    [
        SMOOTH,
        "for _ in range(nt):\n    v = u.transpose()[::-2]\n    v[1:] += 0.5 * v[:-1]\n    top = u.max()",
        "for _ in range(nt):\n    u[0] = 1\n    u = u - 0.1 * xp.roll(u, 1, 0)",
        "for _ in range(nt):\n    lower[...] = lower - u[:-1]\n    w = xp.zeros((21, 30)) + np.sqrt(u)",
        "for _ in range(nt):\n    u[2] += 1\n    u[int(u[2, 2]) * 4] *= 2",
    ],
)
def test_cupy_arrays_are_used_in_place(cupy, cell):
    def start(xp):
        u = xp.asarray(FIELD.copy())
        return {"np": np, "xp": xp, "u": u, "former": u, "lower": u[1:], "nt": 5}

    want, got = start(np), start(cupy)
    exec(cell, want)
    report = stencil_nb.run(cell, got, "cupy", strict=True)
    assert report.kernels and report.transfer_seconds == 0
    for name, value in want.items():
        if isinstance(value, np.ndarray | np.generic):
            assert isinstance(got[name], cupy.ndarray), name
            np.testing.assert_array_equal(got[name].get(), value, err_msg=name)
    assert (got["u"] is got["former"]) == (want["u"] is want["former"])


@pytest.mark.parametrize(
    ("cell", "target", "reason"),
    [
        ("u[:] = u + host", "cupy", "mixes NumPy's arrays with CuPy's"),
        ("u[:] = u + np.ones(30)", "cupy", "np.ones"),
        ("u += 1", "numba", "CuPy arrays compile only on the target cupy"),
    ],
)
def test_cupy_arrays_are_left_to_cupy_where_they_cannot_compile(cupy, cell, target, reason):
    with pytest.raises(stencil_nb.CompileError, match=reason):
        stencil_nb.run(cell, {"np": np, "u": cupy.asarray(FIELD), "host": FIELD}, target, strict=True)


def test_a_live_frame_is_cut_on_the_device(fake):
    pytest.importorskip("ipywidgets")
    from stencil_nb.runtime.cell import run_cell
    from stencil_nb.runtime.session.session import Session
    from stencil_nb.runtime.session.targets import Options
    from stencil_nb.widgets.sampling.fields import sample

    u, frames = np.random.default_rng(0).random((40, 30, 20)).T, []

    def observer(progress):
        before = fake.log["down"]
        frame = progress.inspect(progress.lookup("u"), functools.partial(sample, "u"))
        frames.append((frame, fake.log["down"] - before))

    observer.interval, observer.reads_variables = 0, True
    run_cell(Session(Options("cupy"), observer), SMOOTH, {"u": u, "nt": 4})
    frame, fetched = frames[-1]
    assert fetched == u[10].nbytes
    np.testing.assert_array_equal(frame.values, sample("u", u).values)


@pytest.mark.parametrize(("text", "is_cut"), [("np.hypot(u, np.multiply(v, nt))", True), ("total()", False)])
def test_a_live_expression_is_computed_on_the_device_where_it_can_be(fake, text, is_cut):
    pytest.importorskip("ipywidgets")
    from stencil_nb.runtime.cell import run_cell
    from stencil_nb.runtime.session.session import Session
    from stencil_nb.runtime.session.targets import Options
    from stencil_nb.widgets.sampling.fields import sample
    from stencil_nb.widgets.sampling.watch import Watch

    u, v = np.random.default_rng(0).random((2, 12, 10, 8))
    namespace, watch, fetched = {"np": np, "u": u, "v": v, "nt": 4, "total": lambda: u + v}, Watch(text), []

    def observer(progress):
        before = fake.log["down"]
        watch.during_run(progress, namespace)
        fetched.append(fake.log["down"] - before)

    observer.interval, observer.reads_variables = 0, True
    run_cell(Session(Options("cupy"), observer), SMOOTH + "\n    v += u", namespace)
    assert max(fetched) == (u[6].nbytes if is_cut else 2 * u.nbytes)
    np.testing.assert_array_equal(watch.latest.values, sample(text, eval(text, namespace)).values)
