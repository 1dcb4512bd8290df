"""The compiler's thread keeps out of the way of the user's code, of a fork and of the exit."""

import gc
import threading
import time

import numpy as np
import pytest
from support.oracle import run
from support.processes import finish as printed_by
from support.processes import in_a_child, needs_fork, start
from support.tiers import finish

from stencil_nb.system import background
from stencil_nb.system.background import Job, worker
from stencil_nb.system.garbage import collecting_rarely
from stencil_nb.system.pacing import give_way


@pytest.fixture
def busy(monkeypatch):
    """The process does not count as idle, until this event is cleared."""
    is_busy = threading.Event()
    is_busy.set()
    monkeypatch.setattr(
        background._Worker, "_listen", lambda self: setattr(self, "_is_idle", not is_busy.is_set())
    )
    worker._is_idle = False
    return is_busy


def halted_job():
    """A job that has lost its leave between its two pieces."""
    halted, pieces = threading.Event(), []

    def work():
        pieces.append(1)
        if not halted.is_set():
            job.leave = 0.0
            halted.set()
        give_way()
        pieces.append(2)
        return "done"

    job = Job(work)
    job.leave = 1e9
    worker.submit(job)
    halted.wait()
    return job, pieces


def test_a_job_without_leave_waits_until_the_process_is_idle(busy):
    job, pieces = halted_job()
    urgent = Job(lambda: list(pieces))
    finish(urgent)
    assert (urgent.result(), job.done.is_set()) == ([1], False)
    busy.clear()
    job.done.wait()
    assert (job.result(), pieces) == ("done", [1, 2])


def test_a_sleeping_process_is_idle():
    job = Job(lambda: "done")
    worker.submit(job)
    job.done.wait()
    assert job.result() == "done"


def test_a_failure_is_kept_for_the_caller_and_the_thread_goes_on():
    failing, working = Job(lambda: 1 // 0), Job(lambda: "done")
    finish(failing)
    finish(working)
    assert working.result() == "done"
    with pytest.raises(ZeroDivisionError):
        failing.result()


def test_a_halted_job_does_not_hold_up_a_named_target(busy, fresh_sites):
    job, _ = halted_job()
    assert run("u += 1", {"u": np.ones(3)}, strict=True).kernels
    finish(job)


@needs_fork
def test_a_forked_child_starts_a_halted_job_afresh(busy):
    job, pieces = halted_job()

    def child():
        finish(job)
        assert pieces == [1, 1, 2]

    in_a_child(child)
    finish(job)
    assert pieces == [1, 2]


def test_the_exit_does_not_wait_for_a_compile():
    script = """
        import itertools, threading, numpy as np, stencil_nb
        from stencil_nb.system.background import Job, worker
        began = threading.Event()
        def for_ever():
            for n in itertools.count():
                stencil_nb.run("u[1:] = u[:-1]" + " + u[1:]" * n, {"u": np.ones(9)}, "numba")
                began.set()
        job = Job(for_ever)
        job.leave = 1e9
        worker.submit(job)
        began.wait()
        print("leaving")
    """
    assert printed_by(start(script)) == ["leaving"]


def test_loading_the_extension_returns_at_once_and_warms_the_back_end():
    script = """
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        InteractiveShell.instance().run_line_magic("load_ext", "stencil_nb")
        print("llvmlite" in sys.modules)
        from stencil_nb.system.background import worker
        worker._thread.join()
        print("stencil_nb.compile.backends.numba" in sys.modules)
    """
    assert printed_by(start(script)) == ["False", "True"]


def test_the_collectors_threshold_is_raised_only_during_a_job():
    before = gc.get_threshold()
    job = Job(gc.get_threshold)
    job.leave = float("inf")
    worker.submit(job)
    job.done.wait()
    assert job.result()[0] > before[0]
    deadline = time.monotonic() + 60
    while gc.get_threshold() != before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert gc.get_threshold() == before


def test_a_threshold_that_the_user_sets_meanwhile_is_kept():
    before = gc.get_threshold()
    with collecting_rarely():
        gc.set_threshold(1234)
    try:
        assert gc.get_threshold() == (1234, *before[1:])
    finally:
        gc.set_threshold(*before)
