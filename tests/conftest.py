import copy
import functools
import math
import os
import signal
import textwrap
import zlib

import pytest
from support import fake_cupy, reference_backend, verifying
from support.oracle import ON_A_GPU, assert_matches, forget_sites, prepare, usable

from stencil_nb.compile.backends.cuda.availability import hardware
from stencil_nb.compile.backends.numba import calibration
from stencil_nb.compile.backends.numba.run.team_size import TeamSize
from stencil_nb.runtime.dispatch import builds
from stencil_nb.runtime.session.race import Race
from stencil_nb.system import rates

DEVICES = ["cupy:emulated", "jax:cpu", *ON_A_GPU]


def pytest_configure():
    # A shell's background job ignores interrupts, and tests that wait for one would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    verifying.verify_passes()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Put each test into its tier, before `-m` selects."""
    seen = set()
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled and not (item.get_closest_marker("gpu") or item.get_closest_marker("slow")):
            # A checksum of the name, unlike a stride, favours no value of any parameter.
            is_drawn = zlib.crc32(item.name.encode()) % sampled.args[0] == 0
            if item.function in seen and not is_drawn:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)
        if (
            item.path.parent.name == "passes"
            or item.path.name == "test_host.py"
            or "on_reference" in item.fixturenames
        ):
            item.add_marker(pytest.mark.fast)
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(1800))
    # Time on a GPU node is short, so the long sweeps run there only under `-m "gpu and slow"`.
    if config.option.markexpr == "gpu":
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests leave the user's cache alone. Set the variable to keep one between runs."""
    os.environ.setdefault("STENCIL_NB_CACHE", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(autouse=True)
def no_races(request, monkeypatch):
    """What runs where does not depend on the machine's speed, except in a test that is marked `clocked`."""
    if not request.node.get_closest_marker("clocked"):
        monkeypatch.setattr(Race, "record", lambda *_: None)
        monkeypatch.setattr(Race, "iterations_to_time", lambda *_: None)


@pytest.fixture(autouse=True)
def usual_processor(request, monkeypatch):
    """Nor do the threads and the model's tilings."""
    if not request.node.get_closest_marker("clocked"):
        monkeypatch.setattr(rates, "known", functools.cache(lambda: rates.USUAL))
        monkeypatch.setattr(calibration, "WORTH_MEASURING", math.inf)
        monkeypatch.setattr(TeamSize, "record", lambda *_: None)
        monkeypatch.setattr(TeamSize, "is_due", lambda *_: False)


@pytest.fixture(autouse=True)
def no_gpu_for_auto(monkeypatch):
    """Nor on whether it has a card."""
    monkeypatch.setattr("stencil_nb.system.machine.may_have_a_gpu", lambda: False)


@pytest.fixture(autouse=True)
def well_formed_programs():
    yield
    found, verifying.faults[:] = list(verifying.faults), []
    assert not found


def on(name, *marks):
    return pytest.param(name, marks=[pytest.mark.gpu] if name in ON_A_GPU else marks)


@pytest.fixture(params=map(on, DEVICES))
def device_target(request):
    """Each target that works on copies of the user's arrays."""
    return usable(request.param)


@pytest.fixture(params=map(on, ["cupy:emulated", "cupy"]))
def cuda_target(request):
    return usable(request.param)


@pytest.fixture(params=["numba", *(on(name, pytest.mark.slow) for name in DEVICES if name != "jax:gpu")])
def target(request):
    """Numba, CuPy on a GPU, and in the slow tier the targets that stand in for a device."""
    return usable(request.param)


@pytest.fixture
def matches_numpy(target):
    """`matches_numpy(cell, setup="", **variables)`. By default strict, and demands a kernel."""

    def check(
        source,
        setup="",
        *,
        rtol=0,
        raises=None,
        strict=True,
        target=target,
        threads=None,
        schedule="",
        **variables,
    ):
        report = assert_matches(
            textwrap.dedent(source),
            lambda: prepare(textwrap.dedent(setup), **copy.deepcopy(variables)),
            rtol=rtol,
            raises=raises,
            strict=strict,
            target=target,
            threads=threads,
            schedule=schedule,
        )
        if strict and report and target not in ("numpy", "auto"):
            assert report.kernels
        return report

    return check


@pytest.fixture
def fresh_sites():
    """Forget captures and builds before and after a test that changes how they are made."""
    forget_sites()
    yield
    forget_sites()


@pytest.fixture
def fake(request, fresh_sites):
    """A stand-in for CuPy and a card. Its parameter may be "hip"."""
    usable("cupy:emulated")
    with fake_cupy.installed(is_hip=getattr(request, "param", "cuda") == "hip") as cupy:
        yield cupy


@pytest.fixture
def eager_threads(monkeypatch, fresh_sites):
    """Small grids are threaded as large ones are."""
    monkeypatch.setattr("stencil_nb.compile.backends.numba.run.plans.WORK_PER_BARRIER", 1)
    monkeypatch.setattr("stencil_nb.compile.backends.numba.run.plans.WORK_PER_WAKING", 1)


@pytest.fixture
def on_reference(monkeypatch, fresh_sites):
    """Programs run on the reference back end, which needs no compiling."""
    monkeypatch.setattr(builds, "load_backend", lambda target: reference_backend)


@pytest.fixture
def device_orders(device_target, monkeypatch):
    """Go through it to repeat a test: on the emulator, in a new order on several resident blocks, and then
    launched and coarsened as in a large grid.
    """

    def orders():
        yield
        if device_target == "cupy:emulated":
            emulator = hardware("emulated")
            monkeypatch.setattr(emulator, "seed", 1)
            monkeypatch.setattr("stencil_nb.compile.schedule.gpu.resident._BLOCK_BARRIER", 1e9)
            forget_sites()
            yield
            monkeypatch.setattr("stencil_nb.compile.schedule.gpu.resident.MOST_CELLS", 0)
            monkeypatch.setattr("stencil_nb.compile.boxes.SHORT_ROW", 0)
            monkeypatch.setattr("stencil_nb.compile.backends.cuda.codegen.launch_shape._WAVES", 1e-9)
            monkeypatch.setattr("stencil_nb.compile.backends.cuda.codegen.launch_shape._MOST_COARSENING", 4)
            forget_sites()
            yield
            forget_sites()

    return orders()


@pytest.fixture(scope="module")
def ranks_end_with_the_module():
    from stencil_nb.compile.backends.mpi.notebook import cluster

    usable("mpi:2")
    yield
    cluster.stop()
