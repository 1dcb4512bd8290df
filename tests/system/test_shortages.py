"""An allocation or a thread that the system refuses leaves whole data and a kernel that still works."""

import itertools
import sys
import threading
import types

import numpy as np
import pytest
from support.oracle import assert_matches, run
from support.processes import finish, start

import stencil_nb
from stencil_nb.compile.backends.numba.run import launch, scratch, thread_pool
from stencil_nb.runtime.dispatch import lowering
from stencil_nb.runtime.launch import bindings, rollback

CELLS = {
    "scratch and a temporary": """
for n in range(30):
    flux = u[1:] - u[:-1]
    u[1:-1] += 0.25 * (flux[1:] - flux[:-1])
""",
    "rollback": """
for n in range(30):
    flux = u[1:] - u[:-1]
    u[1:-1] += 0.25 * (flux[1:] - flux[:-1])
    assert u[5] < 9
""",
}
SMOOTH = CELLS["scratch and a temporary"]


def field(length=300):
    return {"u": np.random.default_rng(0).random(length)}


class Allocator:
    """Stands in for NumPy where the runtime allocates, and refuses the requests that `fails` picks."""

    def __init__(self, monkeypatch):
        self.requests, self.fails = 0, lambda number: False
        for module, names in ((scratch, ["empty", "ndarray"]), (rollback, ["empty_like"])):
            guarded = {name: self._guarded(getattr(np, name)) for name in names}
            monkeypatch.setattr(module, "np", types.SimpleNamespace(**vars(np) | guarded))
        monkeypatch.setattr(launch.Launch, "checkpoint", self._guarded(launch.Launch.checkpoint))
        monkeypatch.setattr(scratch, "_LARGEST_KEPT", 0)
        scratch._kept.clear()

    def _guarded(self, allocate):
        def guarded(*args):
            self.requests += 1
            if self.fails(self.requests):
                raise MemoryError
            return allocate(*args)

        return guarded


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("lasting", [False, True])
def test_each_allocation_in_turn_fails(cell, lasting, monkeypatch, fresh_sites):
    monkeypatch.setattr("stencil_nb.compile.backends.numba.run.executable._WORK_PER_CALL", 10_000)
    monkeypatch.setattr("stencil_nb.compile.backends.numba.run.executable._FEWEST_ITERATIONS_IN_CALLER", 1)
    allocator = Allocator(monkeypatch)
    for first in itertools.count(1):
        allocator.requests = 0
        allocator.fails = lambda number, first=first: number >= first if lasting else number == first
        report = assert_matches(CELLS[cell], field, strict=False)
        if allocator.requests < first:
            break
    assert first > 2
    assert (bool(report.kernels), report.fallbacks) == (True, [])


def test_the_report_and_strict_name_the_shortage(monkeypatch):
    Allocator(monkeypatch).fails = lambda number: True
    (fallback,) = assert_matches("v = u + 1", field, strict=False).fallbacks
    assert fallback.reason == "there was not enough memory to run it compiled"
    with pytest.raises(stencil_nb.CompileError, match="not enough memory"):
        run("v = u + 1", field(), strict=True)


def test_no_memory_to_compile(monkeypatch, fresh_sites):
    with monkeypatch.context() as patch:
        patch.setattr(lowering, "run_passes", lambda *_: np.empty(2**60, np.int8))
        report = assert_matches(SMOOTH, field, strict=False)
    assert {fallback.reason for fallback in report.fallbacks} == {"there was not enough memory to compile it"}
    assert assert_matches(SMOOTH, field).kernels


def test_a_result_that_cannot_be_made_leaves_the_other_names_bound(monkeypatch, fresh_sites):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(bindings, "_masked", refuse)
    cell = "for n in range(3):\n    count += 1\n    high = w[w > 0.5]\n    b[:] = a + 1\n    a, b = b, a"
    namespace = {"a": np.zeros(4), "b": np.zeros(4), "w": np.arange(4.0), "count": 0}
    with pytest.raises(MemoryError):
        run(cell, namespace, strict=True)
    assert (namespace["count"], *namespace["a"], *namespace["b"]) == (3, 3, 3, 3, 3, 2, 2, 2, 2)


@pytest.fixture
def few_threads(monkeypatch):
    """No worker is idle, and the system will start only so many."""

    def allow(count):
        start, left = threading.Thread.start, iter(range(count))

        def start_or_refuse(thread):
            if thread.name == "stencil_nb" and next(left, None) is None:
                raise RuntimeError("can't start new thread")
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
        monkeypatch.setattr(thread_pool, "_idle", [])

    return allow


@pytest.mark.parametrize("allowed", [0, 1])
@pytest.mark.parametrize("cell", [SMOOTH, "for n in range(3):\n    for _ in range(n + 9): u *= 0.5"])
def test_a_run_goes_on_without_the_threads_that_it_cannot_start(cell, allowed, few_threads, monkeypatch):
    few_threads(allowed)
    report = assert_matches(cell, lambda: field(300_000), strict=False, threads=2)
    assert (report.threads, bool(report.kernels), len(thread_pool._idle)) == (1, True, allowed)
    monkeypatch.undo()
    assert assert_matches(cell, lambda: field(300_000), threads=2).threads == 2


def test_runs_take_turns_with_the_only_threads_that_there_are(few_threads):
    few_threads(2)
    thread_pool.hire(2)
    shares, idle = [], lambda: None

    def many_runs():
        for _ in range(20):
            thread_pool.run_on_threads(2, shares.append, idle, idle)

    other = threading.Thread(target=many_runs, daemon=True)
    other.start()
    many_runs()
    other.join(90)
    assert sorted(shares) == [0] * 40 + [1] * 40


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space as Linux does")
def test_under_a_real_limit_numpy_raises_on_the_users_line():
    code = """
        import numpy as np, resource, stencil_nb, traceback
        cell = "for n in range(3):\\n    small += 1\\n    v = u + n"
        small, u = np.zeros(1), np.zeros(2**25)
        stencil_nb.run(cell, dict(small=small.copy(), u=u[:99]), "numba")
        limits = resource.getrlimit(resource.RLIMIT_AS)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + u.nbytes * 3 // 4, limits[1]))
        try:
            stencil_nb.run(cell, dict(small=small, u=u), "numba")
        except MemoryError as error:
            print(traceback.extract_tb(error.__traceback__)[-1].lineno, *small)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        stencil_nb.run(cell, namespace := dict(small=small, u=u), strict=True)
        print(*small, namespace["v"].min())
        """
    assert finish(start(code)) == ["3", "1.0", "4.0", "2.0"]
