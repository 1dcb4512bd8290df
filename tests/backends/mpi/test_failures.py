"""Ranks on this machine that exit, freeze or only seem to. `test_network.py` cuts their links."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import rank_functions
from support.oracle import ROOT, usable

from stencil_nb.compile.backends.mpi import availability
from stencil_nb.compile.backends.mpi.notebook import cluster
from stencil_nb.compile.errors import RankError, TargetError

pytestmark = pytest.mark.xdist_group("mpi")
slow = pytest.mark.slow
OPENING = """import ctypes, os, resource, signal, sys, threading, time
import numpy as np
from mpi4py import MPI
import stencil_nb
from stencil_nb import distributed
u, is_second = distributed.zeros((40, 30)), distributed.rank() == 1
@stencil_nb.stencil(strict=True)
def smooth(u, steps):
    for n in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
"""


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    usable("mpi:2")
    monkeypatch.setenv("STENCIL_NB_RANK_TIMEOUT", "3")


@pytest.fixture
def script(tmp_path):
    def run(lines):
        (tmp_path / "job.py").write_text(OPENING + lines)
        done = subprocess.run(
            [availability.mpiexec(), "-n", "2", sys.executable, "job.py"],
            env=os.environ | {"PYTHONPATH": str(ROOT), "UCX_TLS": "self,sm"},
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.parametrize(
    ("lines", "status", "cause"),
    [
        ("if is_second: sys.exit(3)\nsmooth(u, 5)", 3, "rank 1 left alone, with sys.exit(3) on line 11 of"),
        (
            "if is_second: exit('no mesh')\nMPI.COMM_WORLD.Barrier()",
            1,
            "with SystemExit('no mesh') on line 11",
        ),
        ("if is_second: sys.exit(256)\ntime.sleep(999)", 1, "with sys.exit(256)"),
        ("threading.Timer(999, print).start()\nif is_second: sys.exit(4)\nu.max()", 4, "with sys.exit(4)"),
        ("if is_second: raise SystemExit('no mesh')\nu.max()", 1, "left alone, with SystemExit('no mesh')"),
        (
            "if is_second: raise SystemExit(3)\nMPI.COMM_WORLD.Barrier()",
            3,
            "alone, with SystemExit(3) on line 11",
        ),
        (
            "if is_second: sys.exit()\nMPI.COMM_WORLD.allreduce(1)",
            1,
            "rank 0 waits in an MPI call, and rank 1 has left, at sys.exit() on line 11",
        ),
        (
            "def hear(world): return world.recv(source=1)\n"
            "if is_second: raise SystemExit\nhear(MPI.COMM_WORLD)",
            1,
            "rank 0 waits in an MPI call, and rank 1 has left, at SystemExit() on line 12",
        ),
        (
            "def stop(*_): raise SystemExit\nsmooth(u, 5)\nsignal.signal(signal.SIGALRM, stop)\n"
            "signal.alarm(2 * is_second)\nsmooth(u, 10**15)",
            1,
            "rank 1 left alone, with SystemExit() on line 11",
        ),
        ("sys.excepthook = print\nassert not is_second\ntime.sleep(999)", 1, "rank 1 raised AssertionError"),
        (
            "smooth(u, 5)\nsignal.signal(signal.SIGALRM, lambda *_: sys.exit())\n"
            "signal.alarm(2 * is_second)\nsmooth(u, 10**15)",
            1,
            "rank 1 left alone, with sys.exit() on line 12",
        ),
        (
            "if is_second: os.kill(os.getpid(), signal.SIGSTOP)\nu.max()",
            1,
            "is frozen, dead or cut off: rank 0 on",
        ),
    ],
    ids=[
        "status",
        "own_call",
        "busy",
        "thread",
        "raised",
        "raised_own_call",
        "no_error_own_call",
        "own_receive",
        "raised_in_a_loop",
        "own_hook",
        "in_a_loop",
        "frozen",
    ],
)
@pytest.mark.sampled(50)
def test_one_rank_ends_the_job_with_its_cause(lines, status, cause, script):
    returned, said = script(f"{lines}\nprint('went on')")
    assert cause in said and "went on" not in said
    assert returned == status


@pytest.mark.parametrize(
    "lines",
    [
        "try: is_second and sys.exit(2)\nexcept SystemExit as caught: assert caught.code == 2\nu.max()",
        "if is_second: sys.exit()\ntime.sleep(12)",
        "if is_second: sys.exit()\nend = time.time() + 9\nwhile time.time() < end: MPI.COMM_SELF.Barrier()",
        "import socket\nif is_second: sys.exit()\nends = socket.socketpair()\n"
        "signal.signal(signal.SIGALRM, lambda *_: ends[0].send(b'x'))\nsignal.alarm(9)\nends[1].recv(1)",
        "time.sleep(9 * is_second)\nMPI.COMM_WORLD.Barrier()",
        "if is_second: ctypes.PyDLL(None).sleep(10)\nu.max()",
        "MPI.COMM_WORLD.Barrier()\nos.system('kill -STOP $PPID; sleep 10; kill -CONT $PPID; sleep 2')",
    ],
    ids=[
        "caught",
        "finished_early",
        "short_calls",
        "not_mpi",
        "waits_for_work",
        "holds_the_gil",
        "suspended",
    ],
)
@slow
def test_what_is_no_failure_ends_nothing(lines, script):
    assert script(f"{lines}\nif not is_second: print('went on')") == (0, "went on\n")


@slow
def test_ranks_that_all_fail_may_save_first(script, tmp_path):
    status, said = script("if not is_second: time.sleep(2); np.save('last.npy', 1)\nsys.exit(5)")
    assert "left alone" not in said and (tmp_path / "last.npy").exists()
    assert status == 5


@slow
def test_a_save_that_fails_part_way_leaves_the_old_file(script, tmp_path):
    lines = (
        "distributed.save('u.npy', u); u += 1\n"
        "if is_second: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))\n"
        "try: distributed.save('u.npy', u)\n"
        "except OSError as error: print(error)"
    )
    assert script(lines)[1].count("rank 1 could") == 2
    np.testing.assert_array_equal(np.load(tmp_path / "u.npy"), np.zeros((40, 30)))
    assert not list(tmp_path.glob(".*"))


@slow
def test_a_message_that_fails_is_never_taken_for_one_that_came(script):
    """By the calls that compiled code makes, whose status has to fit its table."""
    lines = """from stencil_nb.compile.backends.mpi.rank import channels, world
from stencil_nb.compile.backends.numba.support.table_layout import Channel, Pulse
assert MPI._sizeof(MPI.Status) <= 8 * min(Channel.BUFFERS - Channel.STATUS, Pulse.CELLS - Pulse.STATUS)
if is_second: world.communicator().Send(bytes(99), 0); time.sleep(999)
request, cells = world.communicator().Recv_init(bytearray(9), 1, 0), np.zeros(32, np.int64)
request.Start()
test = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(channels.entry("MPI_Test"))
while not (test(MPI._addressof(request), cells.ctypes.data, cells[1:].ctypes.data) or cells[0]): pass
print('went on', flush=True); MPI.COMM_WORLD.Abort(9)"""
    status, said = script(lines)
    assert status and "truncat" in said.lower() and "went on" not in said


@pytest.mark.parametrize("text", ["soon", "0", "-3", "nan"])
def test_a_bad_timeout_is_refused(text, monkeypatch):
    monkeypatch.setenv("STENCIL_NB_RANK_TIMEOUT", text)
    with pytest.raises(TargetError, match=f"^STENCIL_NB_RANK_TIMEOUT must be 1 or more seconds.*{text}"):
        cluster.ranks_for(2)


@pytest.fixture
def fresh_ranks():
    cluster.stop()
    yield cluster.ranks_for(2)
    cluster.stop()


@pytest.mark.parametrize("frozen", ["rank 1", "rank 0", "the controller"])
@slow
def test_a_frozen_process_is_an_error_in_a_notebook(frozen, fresh_ranks):
    assert fresh_ranks.is_alive
    pids = {"rank 1": fresh_ranks.pids[1:], "rank 0": fresh_ranks.pids}
    for pid in pids.get(frozen, [fresh_ranks._engines._controller.pid]):
        os.kill(pid, signal.SIGSTOP)
    with pytest.raises(RankError, match=f"^{frozen} .*frozen.* 3 s"):
        fresh_ranks.call(rank_functions.wait_for_ever, [(), ()])
    assert cluster.ranks_for(2).call(rank_functions.echo, [(1,), (2,)]) == [1, 2]


@slow
def test_a_rank_that_holds_the_gil_is_no_error_in_a_notebook(fresh_ranks):
    assert fresh_ranks.call(rank_functions.meet_after_holding_the_gil, [(0,), (10,)]) == [10, 10]


@slow
def test_heartbeats_cross_every_link_between_hosts(script):
    lines = """from stencil_nb.compile.backends.mpi.rank.heartbeat import peers_of
for hosts in [k // 8 for k in range(200)], [k % 7 for k in range(40)], [0] * 50, [0] * 39 + [1]:
    peers = [peers_of(rank, hosts) for rank in range(len(hosts))]
    links = {(rank, peer) for rank, own in enumerate(peers) for peer in own}
    assert links == {pair[::-1] for pair in links} and max(map(len, peers)) <= 6
    crossed = {(hosts[a], hosts[b]) for a, b in links if hosts[a] != hosts[b]}
    assert len(crossed) == max(hosts) * (max(hosts) + 1)
"""
    assert script(lines) == (0, "")
