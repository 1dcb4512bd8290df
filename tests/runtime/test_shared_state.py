"""Lost ranks, `compare` and the panel undo no write to a file, and none by a thread or the notebook."""

import contextlib
import mmap
import signal
import sys
import threading
import types

import numpy as np
import pytest
from support.oracle import prepare

import stencil_nb
from stencil_nb.compile.errors import RankError
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.comparing.running import Comparer
from stencil_nb.runtime.snapshots import elements, pages, private_copy
from stencil_nb.runtime.snapshots.private_copy import CannotIsolate, PrivateCopy
from stencil_nb.runtime.snapshots.restore_on_rank_loss import undone_if_lost

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists the pages in use")
GIB = 1 << 30


@pytest.fixture(params=["memmap", "asarray", "anonymous"])
def frames(request, tmp_path):
    if request.param == "anonymous":
        return np.frombuffer(mmap.mmap(-1, 96)).reshape(4, 3)
    mapped = np.memmap(tmp_path / "frames", float, "w+", shape=(4, 3))
    return mapped if request.param == "memmap" else np.asarray(mapped)


def note_after_loss(cell, namespace, meanwhile=lambda: None):
    code, target = compile(cell, "<cell>", "exec"), types.SimpleNamespace(has_remote_ranks=True)
    with pytest.raises(RankError) as raised, undone_if_lost(target, code, namespace):
        exec(code, namespace)
        meanwhile()
        raise RankError("rank 1 died")
    return raised.value.__notes__[-1]


def compare_as_the_magic(cell, namespace):
    return Comparer(cell, namespace, "", lambda session: run_cell(session, cell, namespace)).run(
        ["numba"], None
    )


class Panel(PrivateCopy):
    def __init__(self, cell, namespace):
        self.code = compile(cell, "<cell>", "exec")
        super().__init__(self.code, namespace)

    def play(self):
        exec(self.code, self.namespace)


@contextlib.contextmanager
def waiting_thread(namespace):
    """Yields a function that has the thread call `work`, and waits for it."""
    go = namespace["go"] = threading.Event()
    exec("def wait_and_work():\n    go.wait()\n    work()", namespace)
    thread = threading.Thread(target=namespace["wait_and_work"])
    thread.start()

    def finish():
        go.set()
        thread.join()

    try:
        yield finish
    finally:
        finish()


WORKER = """
a, u, log, done = np.zeros((2, 3)), np.zeros(3), [], False
def work():
    global done
    a[0] = 7
    log.append("theirs")
    done = True
"""


def test_lost_ranks_leave_a_mapping_as_it_is_and_say_so(frames):
    namespace = {"frames": frames, "u": np.zeros(3)}
    note = note_after_loss("u += 1\nframes[1] = u", namespace)
    assert frames[:, 0].tolist() == [0, 1, 0, 0] and not namespace["u"].any()
    assert "frames (in a file or shared memory). Your other variables are as they were" in note


def test_lost_ranks_leave_what_another_thread_wrote():
    namespace = prepare(WORKER)
    namespace["whole"] = namespace["a"].ravel()
    with waiting_thread(namespace) as finish:
        note = note_after_loss("whole[3:] = 1\nu += 1\nlog.append(done)\nfresh = 1", namespace, finish)
    assert namespace["a"][0, 0] == 7 and namespace["done"] and namespace["log"] == [False, "theirs"]
    assert not namespace["u"].any() and "fresh" not in namespace
    assert ": log, whole, done (within reach of another thread" in note


def test_lost_ranks_leave_what_a_signal_handler_wrote():
    namespace = prepare(f"{WORKER}def handle(*_): work()")
    usual = signal.signal(signal.SIGTERM, namespace["handle"])
    try:
        note_after_loss("a[1] = 1\nu += 1", namespace, lambda: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert namespace["a"][0, 0] == 7 and not namespace["u"].any()


def test_lost_ranks_put_back_an_array_on_a_bytearray():
    namespace = prepare("raw = bytearray(16)\nu = np.frombuffer(raw)")
    assert note_after_loss("u += len(raw)", namespace) == "Your variables are as they were before this run."
    assert not any(namespace["raw"])


def test_compare_never_writes_to_a_mapping_and_the_magic_does_once(frames):
    def another_process():
        frames[3] += 1

    # A library's callable is shared with the copy, so this stands for a write from outside.
    namespace = {"frames": frames, "u": np.zeros(3)}
    namespace["meanwhile"] = np.frompyfunc(lambda _: another_process(), 1, 1)
    cell = "for k in range(2):\n    u += 1\n    frames[k] += u\nmeanwhile(0)"
    table = stencil_nb.compare(cell, namespace, ["numba"])
    assert frames[:, 0].tolist() == [0, 0, 0, table.runs] and not namespace["u"].any()
    again = compare_as_the_magic(cell, namespace)
    assert frames[:, 0].tolist() == [1, 2, 0, table.runs + again.runs] and namespace["u"][0] == 2
    assert [(row.error, row.difference) for row in (*table.rows, *again.rows)] == [("", 0)] * 4


def test_compare_leaves_what_another_thread_wrote():
    namespace = prepare(WORKER)
    with waiting_thread(namespace) as finish:
        namespace["meanwhile"] = np.frompyfunc(lambda _: finish(), 1, 1)
        table = stencil_nb.compare("a[1] += 1\nlog.append(1)\nmeanwhile(0)", namespace, ["numba"])
    assert namespace["a"][:, 0].tolist() == [7, 0] and namespace["log"] == ["theirs"] and namespace["done"]
    assert [(row.error, row.difference) for row in table.rows] == [("", 0)] * 2


def test_the_panel_writes_to_a_mapping_only_when_asked_and_undoes_nothing(frames):
    panel = Panel("frames[:2] = 1\ngetattr(frames, 'flush', int)()", {"frames": frames})
    panel.play()
    assert not frames.any()
    frames[3] = 5
    panel.write_back()
    assert frames[:, 0].tolist() == [1, 1, 0, 5]
    panel.reset()
    panel.write_back()
    assert frames[:, 0].tolist() == [1, 1, 0, 5]


def test_write_back_keeps_the_notebooks_changes_within_one_object():
    setup = """
import types
u, z, things = np.zeros(3), np.zeros(2, complex), np.array([None, None])
record = np.zeros(1, [("x", float), ("y", int)])
log, pair, table, seen = [], [0, 0], {"a": 0, "b": 0, "old": 0}, {0}
sim = types.SimpleNamespace(t=0, rate=1)
"""
    cell = """
u[0] += 1; u[2] = -0.0; z[0] = 1j; things[0] = u; record["x"] = 1
log.append("run"); pair[0] += 1; table["a"] += 1; table.pop("old", None); seen.add(1); sim.t += 1
"""
    namespace = prepare(setup)
    panel, n = Panel(cell, namespace), types.SimpleNamespace(**namespace)
    n.u[1], n.z[1], n.things[1], n.record["y"], n.pair[1], n.table["b"], n.sim.rate = (9,) * 7
    n.log.append("notebook")
    n.seen.add(9)
    for runs in (1, 2, 0):
        panel.play() if runs else panel.reset()
        panel.write_back()
        assert n.u.tolist() == [runs, 9, 0] and np.signbit(n.u[2]) == bool(runs)
        assert n.z.tolist() == [1j * bool(runs), 9] and n.record.tolist() == [(bool(runs), 9)]
        assert n.things[0] is (n.u if runs else None) and n.things[1] == 9
        assert n.log == ["run"] * runs + ["notebook"] and n.pair == [runs, 9]
        assert n.table == {"a": runs, "b": 9} | ({} if runs else {"old": 0})
        assert n.seen == {0, bool(runs), 9} and vars(n.sim) == {"t": runs, "rate": 9}


def test_a_copy_shares_a_read_only_mapping_and_refuses_those_that_it_cannot_keep(tmp_path, monkeypatch):
    written = np.memmap(tmp_path / "file", float, "w+", shape=9)
    namespace = {"w": written, "r": np.memmap(tmp_path / "file", float, "r")}
    assert Panel("r", namespace).namespace["r"] is namespace["r"]
    with pytest.raises(CannotIsolate, match="r and w may be two mappings"):
        Panel("w[:] = r", namespace)
    monkeypatch.setattr(private_copy, "MOST_MAPPED_BYTES", 64)
    with pytest.raises(ValueError, match=r'too much to copy\. Map it with mode="r"'):
        stencil_nb.compare("w[0] = 1", namespace)


@on_linux
@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize("use", ["lost ranks", "compare", "panel"])
def test_the_unused_part_of_a_roomy_array_is_left_untouched(use, in_a_file, tmp_path):
    shape = (2 * GIB // 8000, 1000)
    roomy = np.memmap(tmp_path / "roomy", float, "w+", shape=shape) if in_a_file else np.zeros(shape)
    roomy[-1] = 2
    if pages.bytes_in_use(roomy) > GIB:
        pytest.skip("this system does not tell which parts are in use")
    cell, namespace = "roomy[5] += roomy[-1]", {"roomy": roomy}
    if use == "lost ranks":
        note_after_loss(cell, namespace)
    elif use == "compare":
        assert compare_as_the_magic(cell, namespace).rows[1].difference == 0
    else:
        panel = Panel(cell, namespace)
        for action in (panel.play, panel.reset, panel.play, panel.write_back):
            action()
        assert pages.bytes_in_use(panel.namespace["roomy"]) < GIB // 16
    assert roomy[5, 0] == (0 if use == "lost ranks" and not in_a_file else 2)
    edges = pages._touched_memory(*np.lib.array_utils.byte_bounds(roomy))
    assert (edges[1::2] - edges[::2]).sum() < GIB // 16


@pytest.mark.parametrize("dtype", ["?", "f4", "c16", "U3", "M8[s]", [("x", "i1"), ("y", "f8", 2)]])
@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-3, 5:], np.s_[:, 7], np.s_[4, 4, ...], np.s_[:0]])
def test_sparse_copies_and_changes_are_exact(dtype, view):
    base = np.zeros((700, 600), dtype)
    base[4, 4] = base[-1, 7] = base[300:303] = np.ones((), dtype)
    for array in (base[view], base[view].T):
        copy = elements.sparse_copy(array)
        assert copy.strides == array.copy("K").strides
        np.testing.assert_array_equal(copy, array, strict=True)
        elements.write_changes(copy, np.zeros(array.shape, dtype), array)
        np.testing.assert_array_equal(copy, np.zeros(array.shape, dtype))
