"""Several threads in one function, and children that are forked at awkward moments."""

import multiprocessing
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.oracle import run, usable
from support.processes import finish, in_a_child, needs_fork, start
from support.racing import check, compiled, together

from stencil_nb.compile.backends.autotune import Tuner
from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.llvm import machine_code
from stencil_nb.compile.backends.numba.run import scratch
from stencil_nb.compile.schedule.cpu.split_tiling import Tiling
from stencil_nb.runtime.dispatch import variants


@pytest.mark.parametrize("lengths", [[50, 50, 50, 50], [50, 70, 300_000, 300_001]])
def test_threads_that_race_to_the_first_call_do_its_work_once(lengths, fresh_sites, monkeypatch):
    captures, capture = [], variants.capture
    monkeypatch.setattr(variants, "capture", lambda *args: captures.append(1) or capture(*args))
    check(0, 51)  # Threads may each open the function, but from now on they share its sites.
    captures.clear()
    check(0, 52)
    for_one_shape = len(captures)
    captures.clear()
    together(lambda k: [check(k + 9 * n, lengths[k]) for n in range(5)], range(4))
    assert len(captures) == for_one_shape * len(set(lengths))


def test_threads_that_race_in_a_new_process():
    code = """
        import sys
        sys.path.insert(0, "tests")
        from support.racing import check, together
        print(*together(lambda k: check(k, 50 + k // 2), range(4)))
        """
    assert finish(start(code)) == ["1"] * 4


def test_threads_that_parse_together_leave_the_warnings_on(fresh_sites, monkeypatch):
    """Python's `catch_warnings` is not safe on threads: the last to leave puts back what it found."""
    leave, filters = warnings.catch_warnings.__exit__, list(warnings.filters)

    def leave_late(*args):
        time.sleep(0.05)
        return leave(*args)

    def define_and_call(k):
        time.sleep(0.02 * k)
        run(f"def f():\n    for n in range({k}): pass\nf()", {}, target="numpy")

    with monkeypatch.context() as patch:
        patch.setattr(warnings.catch_warnings, "__exit__", leave_late)
        together(define_and_call, range(2))
    assert warnings.filters == filters


def test_a_trial_that_two_threads_make_takes_the_place_of_no_other():
    tilings = [Tiling(depth, 0, 1, (1, 1)) for depth in (8, 4, 2)]
    tuner = Tuner(tilings, "two threads")
    tuner.record(tilings[0], 1.0)
    tuner.record(tilings[0], 1.0)
    assert tuner.on_trial == tilings[1]


def test_scratch_memory_is_reused_but_never_shared():
    first, second = threading.Event(), threading.Event()
    blocks = [scratch.reserve(9999, user) for user in (first, second)]
    assert not np.shares_memory(blocks[0].memory, blocks[1].memory)
    del second
    assert scratch.reserve(9999, first) is blocks[1]
    check(0)
    ((block, _),) = scratch._kept
    check(1)
    assert scratch._kept[0][0] is block


@needs_fork
def test_a_child_and_its_parent_both_keep_their_threads():
    def child():
        assert check(1) == 2
        in_a_child(lambda: check(2))

    assert check(0) == 2
    in_a_child(child)
    assert check(3) == 2


@needs_fork
def test_a_pool_of_forked_workers():
    assert check(0) == 2
    with warnings.catch_warnings(action="ignore"), multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(check, range(4)).get(90) == [2] * 4


@needs_fork
def test_a_fork_while_another_thread_runs():
    u, done = np.zeros(300_000), threading.Event()
    check(0)

    def keep_busy():
        while not done.is_set():
            compiled(u, 200)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for seed in range(3):
                in_a_child(lambda seed=seed: check(seed))
        finally:
            done.set()
    busy.result()


@needs_fork
def test_a_fork_while_another_thread_compiles(fresh_sites, monkeypatch, tmp_path):
    began, compile = threading.Event(), jit._compile

    def slowly(*args):
        with machine_code.LLVM_LOCK:
            began.set()
            time.sleep(0.2)
            return compile(*args)

    def child():
        u = np.ones(3)
        run("u *= 3", {"u": u}, strict=True)
        assert list(u) == [3, 3, 3]

    monkeypatch.setenv("STENCIL_NB_CACHE", str(tmp_path))
    monkeypatch.setattr(jit, "_loaded", {})
    monkeypatch.setattr(jit, "_compile", slowly)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(run, "u += 1", {"u": np.ones(3)}, strict=True)
        began.wait()
        in_a_child(child)
    assert compiling.result().kernels


@needs_fork
def test_a_child_that_is_forked_inside_a_step_can_be_interrupted():
    def child():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    results = []
    run("for n in range(1): results.append(fork())", {"fork": lambda: in_a_child(child), "results": results})
    assert results == [None]


@needs_fork
def test_jax_in_a_forked_child_is_an_error_and_not_a_hang():
    def child():
        with pytest.raises(ValueError, match=r"JAX cannot run here.*spawn"):
            run("u += 1", {"u": u}, target="jax:cpu")
        assert list(u) == [2, 2]

    u = np.ones(2)
    run("u += 1", {"u": u}, target=usable("jax:cpu"))
    in_a_child(child)
