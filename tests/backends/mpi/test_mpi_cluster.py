"""The life of real MPI ranks: starting, calling, failing and ending. Everything is on loopback."""

import contextlib
import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.oracle import ROOT
from support.rank_functions import (
    add_one_in_place,
    echo,
    fail_on,
    from_the_left,
    place_and_total,
    print_twice,
    wait_for_ever,
)

import stencil_nb
from stencil_nb.compile.backends.mpi import availability
from stencil_nb.compile.backends.mpi.notebook import cluster, link, server
from stencil_nb.compile.backends.mpi.notebook.cluster import RankError
from stencil_nb.compile.errors import TargetError
from stencil_nb.system.machine import usable_cores

if availability.obstacle("2"):
    pytest.skip(availability.obstacle("2"), allow_module_level=True)

import ipyparallel
import psutil

from stencil_nb.compile.backends.mpi.notebook import attached, launcher, process_main

pytestmark = pytest.mark.xdist_group("mpi")
slow = pytest.mark.slow
MEGABYTE = 1 << 20
IMPORT = (
    "from stencil_nb.compile.backends.mpi import availability\n"
    "from stencil_nb.compile.backends.mpi.notebook import cluster\n"
)


@pytest.fixture(scope="module", autouse=True)
def only_our_own_ranks():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("STENCIL_NB_CLUSTER", raising=False)
        yield
    cluster.stop()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def have_ended(processes):
    return eventually(lambda: not any(map(launcher._runs, processes)))


def processes_and_folder(rank_pid):
    """All that was started for these ranks, found by the folder that they work in."""
    rank = psutil.Process(rank_pid)
    owner = rank.parent().parent().parent()
    found = []
    for process in owner.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.cwd() == rank.cwd())
    return found, Path(rank.cwd())


def memory(processes):
    return np.array([process.memory_info().rss for process in processes])


@pytest.mark.parametrize(
    ("place", "reason"), [("0", "1 or more"), ("-1", "1 or more"), ("two", "1 or more"), ("65", "at most 64")]
)
def test_a_bad_number_of_ranks_is_refused(place, reason):
    assert reason in availability.obstacle(place)


@pytest.mark.parametrize("package", ["mpi4py", "ipyparallel"])
def test_a_missing_package_comes_with_its_cure(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(TargetError, match=f"{package} is not installed: run `pip install"):
        cluster.ranks_for(2)


def test_the_environments_mpiexec_comes_before_the_one_on_the_path(tmp_path, monkeypatch):
    own, other = tmp_path / "own", tmp_path / "other"
    monkeypatch.setattr(availability.sysconfig, "get_path", lambda name: str(own))
    monkeypatch.setenv("PATH", str(other))
    monkeypatch.delenv("MPI4PY_LIBMPI", raising=False)
    assert "no mpiexec" in availability.obstacle("2")
    for program in other / "mpiexec", own / "mpiexec", own / "mpiexec.gforker":
        program.parent.mkdir(exist_ok=True)
        program.touch(0o700)
        assert availability.mpiexec() == program
    named = other.rename(tmp_path / "bin") / "mpiexec"
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "lib/x86_64-linux-gnu/libmpi.so.40"))
    assert availability.mpiexec() == named


def test_asking_starts_nothing_and_imports_nothing_slow():
    code = (
        f"{IMPORT}import sys; print(repr(availability.obstacle('64')), cluster.rank_count(None), "
        "cluster.rank_count(5), {'ipyparallel', 'mpi4py.MPI'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed == f"'' {min(usable_cores(), 64)} 5 set()\n"


def test_a_failing_import_in_this_process_is_no_reason_to_run_elsewhere(monkeypatch):
    cluster.stop()
    monkeypatch.setitem(sys.modules, launcher.__name__, None)
    with pytest.raises(RankError, match="did not start: ModuleNotFoundError"):
        stencil_nb.run("u[1:] += u[:-1] / 7", {"u": np.zeros((30, 7))}, "mpi:2")


def test_threads_get_the_same_ranks_quietly_and_each_its_own_answers(capfd):
    cluster.stop()
    with ThreadPoolExecutor(3) as pool:
        answers = list(
            pool.map(lambda n: cluster.ranks_for(2).call(place_and_total, [(n,), (10,)]), range(3))
        )
    pids = cluster.ranks_for(2).pids
    assert answers == [[(rank, 2, pids[rank], n + 10) for rank in range(2)] for n in range(3)]
    assert capfd.readouterr() == ("", "")


def test_nested_arrays_arrive_writeable_and_aligned():
    big = np.arange(120_000.0).reshape(300, 400)
    frozen = big.copy()
    frozen.flags.writeable = False
    odd = [
        big[::2],
        big.T,
        frozen,
        big.astype(complex),
        np.zeros((0, 3)),
        np.array(2),
        np.arange(5, dtype="i1"),
    ]
    nests = [(odd, tuple(big[:30] + n for n in range(70))), ([], (big,))]
    results = cluster.ranks_for(2).call(add_one_in_place, [(nest,) for nest in nests])
    for nest, result in zip(nests, results, strict=True):
        for sent, received in zip([*nest[0], *nest[1]], [*result[0], *result[1]], strict=True):
            np.testing.assert_array_equal(received, sent + 1, strict=True)
            assert received.flags.writeable and received.flags.aligned


def test_ranks_exchange_large_messages():
    sent = [np.arange(500_000.0), -np.arange(500_000.0)]
    received = cluster.ranks_for(2).call(from_the_left, [(array,) for array in sent])
    np.testing.assert_array_equal(received, sent[::-1])


def test_a_rank_may_print_any_text():
    assert cluster.ranks_for(2).call(print_twice, [("20 °C",)] * 2) == ["20 °C"] * 2


def test_large_arrays_are_packed_without_a_copy():
    from stencil_nb.compile.backends.mpi.notebook.messages import Payload

    array = np.ones((400, 400))
    assert np.shares_memory(Payload([(array[100:],)]).open()[0][0], array)


def test_nothing_keeps_arguments_or_results():
    ranks = cluster.ranks_for(2)
    processes, _ = processes_and_folder(ranks.pids[0])
    before = memory(processes)
    array = np.ones(64 * MEGABYTE, np.uint8)
    results = ranks.call(echo, [(array,)] * 2)
    references = [weakref.ref(value) for value in (array, *results)]
    del array, results
    assert eventually(lambda: all(reference() is None for reference in references), 10)
    assert eventually(lambda: (memory(processes) - before).max() < 32 * MEGABYTE, 10)


@slow
def test_memory_stays_flat_over_thousands_of_calls():
    ranks = cluster.ranks_for(2)
    processes = [psutil.Process(), *processes_and_folder(ranks.pids[0])[0]]
    sizes = []
    for calls in 200, 2000:
        for _ in range(calls):
            ranks.call(echo, [(np.ones(10_000),)] * 2)
        sizes.append(memory(processes))
    assert (sizes[1] - sizes[0]).max() < 4 * MEGABYTE


def test_local_ranks_are_private_and_out_of_reach_of_an_interrupt():
    ranks = cluster.ranks_for(2)
    ranks.call(place_and_total, [(1,), (1,)])
    processes, folder = processes_and_folder(ranks.pids[0])
    sockets_of = psutil.Process.net_connections if psutil.version_info >= (6,) else psutil.Process.connections
    # No setting keeps Open MPI's launcher on loopback.
    private = [p for p in processes if Path(p.exe()).name not in ("orterun", "prterun", "prte")]
    addresses = {socket.laddr.ip for process in private for socket in sockets_of(process)}
    assert addresses and all(ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback for a in addresses)
    assert folder.stat().st_mode & 0o077 == 0
    assert os.getpgrp() not in {os.getpgid(process.pid) for process in processes}


def test_a_request_that_cannot_be_sent_loses_no_array():
    slabs, values = link.RankDevice(link.Link(cluster.ranks_for(2))), np.zeros(3)
    slabs.link.enqueue(server.allocate, -1, (3,), values.dtype, slabs.distribution)
    slabs.link.enqueue(server.upload, -1, (range(3),), np.arange(3.0))
    with pytest.raises(TypeError, match="pickle"):
        slabs.link.ask_all(echo, threading.Lock())
    slabs.download(link.Handle(-1), values)
    assert values.tolist() == [0, 1, 2]


def test_a_mistaken_call_leaves_the_ranks_running():
    ranks = cluster.ranks_for(2)
    with pytest.raises(ValueError, match="2 ranks need"):
        ranks.call(echo, [(1,)])
    with pytest.raises(TypeError, match="pickle"):
        ranks.call(echo, [(1,), (threading.Lock(),)])
    assert ranks.call(echo, [(1,), (2,)]) == [1, 2]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_neither_uses_nor_stops_its_parents_ranks():
    ranks = cluster.ranks_for(2)
    if not (child := os.fork()):
        status = 1
        try:
            with pytest.raises(RankError, match="forked"):
                ranks.call(echo, [(1,), (2,)])
            cluster.stop()
            status = int(ranks.is_alive)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert cluster.ranks_for(2) is ranks
    assert ranks.call(echo, [(1,), (2,)]) == [1, 2]


@contextlib.contextmanager
def ranks_that_must_end(count=2):
    ranks = cluster.ranks_for(count)
    processes, folder = processes_and_folder(ranks.pids[0])
    maps = psutil.Process(ranks.pids[0]).memory_maps() if sys.platform == "linux" else []
    yield ranks
    assert not [each.path for each in maps if each.path.startswith("/dev/shm") and os.path.exists(each.path)]
    assert not ranks.is_alive
    assert have_ended(processes)
    assert not folder.exists()


def test_an_exception_on_one_rank_ends_the_others_wait():
    with ranks_that_must_end() as ranks, pytest.raises(RankError) as caught:
        ranks.call(fail_on, [(1, "raise")] * 2)
    assert str(caught.value).startswith("rank 1 raised ZeroDivisionError: no such plane. ")
    assert "in fail_on" in caught.value.__notes__[0]
    with pytest.raises(RankError, match="rank 1 raised ZeroDivisionError"):
        ranks.call(echo, [(1,), (2,)])


def test_a_killed_rank_is_named_with_its_last_words_on_every_thread():
    with ranks_that_must_end() as ranks, ThreadPoolExecutor(1) as other:
        slabs, values = link.RankDevice(link.Link(ranks)), np.zeros(3)
        held = slabs.upload(values)
        with pytest.raises(RankError, match=r"(?s)^rank 1 died.*no room on this node"):
            slabs.link.ask_all(fail_on, 1, "die")
        with pytest.raises(RankError, match="rank 1 died"):
            other.submit(slabs.download, held, values).result()


@slow
def test_a_shortage_in_this_process_says_that_the_ranks_are_gone():
    def run_short():
        raise MemoryError("no room for the reply")

    with ranks_that_must_end() as ranks, pytest.raises(RankError, match="MemoryError: no room for the reply"):
        ranks.call(wait_for_ever, [(), ()], give_up=run_short)


@slow
@pytest.mark.parametrize("module", ["mpi4py", "llvmlite"])
def test_a_failing_import_on_the_ranks_is_shown(module, tmp_path, monkeypatch):
    cluster.stop()
    (tmp_path / f"{module}.py").write_text("raise ImportError('libfoo.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RankError, match=r"ImportError: libfoo\.so is missing") as caught:
        cluster.ranks_for(2)
    assert "\x1b" not in "".join(getattr(caught.value, "__notes__", ()))


def test_giving_up_stops_blocked_ranks(tmp_path):
    marker = tmp_path / "waiting"
    with ranks_that_must_end() as ranks, pytest.raises(RankError, match="told to stop"):
        ranks.call(wait_for_ever, [(marker,), ()], give_up=marker.exists)


@pytest.mark.parametrize("generations_up", [0, pytest.param(1, marks=slow), pytest.param(2, marks=slow)])
def test_a_death_between_calls_costs_only_a_restart(generations_up):
    """Of a rank, of mpiexec, and of its watchdog."""
    with ranks_that_must_end() as ranks:
        rank = psutil.Process(ranks.pids[1])
        [rank, *rank.parents()][generations_up].kill()
        assert eventually(lambda: not ranks.is_alive)
        assert cluster.ranks_for(2).call(echo, [(1,), (2,)]) == [1, 2]
    with pytest.raises(RankError, match=r"died|mpiexec ended"):
        ranks.call(echo, [(1,), (2,)])


@slow
def test_stopping_from_another_thread_ends_a_call(tmp_path):
    marker = tmp_path / "waiting"
    with ranks_that_must_end() as ranks, ThreadPoolExecutor(1) as pool:
        call = pool.submit(ranks.call, wait_for_ever, [(marker,), ()])
        assert eventually(marker.exists)
        cluster.stop()
        assert isinstance(call.exception(60), RankError)


@slow
@pytest.mark.parametrize("count", [1, 8])
def test_another_count_replaces_the_ranks(count):
    with ranks_that_must_end():
        ranks = cluster.ranks_for(count)
    expected = [(rank, count, pid, count) for rank, pid in enumerate(ranks.pids)]
    assert ranks.call(place_and_total, [(1,)] * count) == expected


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo not enough slots; exit 1", r"(?s)mpiexec ended.*not enough slots.*exited with status 1"),
        pytest.param('shift 2; "$@" & "$@"', r"not one whole MPI world \(.* 0 of 1, 0 of 1\)", marks=slow),
    ],
)
def test_a_failed_start_says_why_and_leaves_nothing(script, reason, tmp_path, monkeypatch):
    cluster.stop()
    mpiexec = tmp_path / "mpiexec"
    mpiexec.write_text(f"#!/bin/sh\n{script}\n")
    mpiexec.chmod(0o700)
    monkeypatch.setattr(launcher, "mpiexec", lambda: mpiexec)
    monkeypatch.setattr(launcher.tempfile, "tempdir", str(tmp_path))
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(RankError, match=reason):
        cluster.ranks_for(2)
    assert have_ended(set(psutil.Process().children(recursive=True)) - before)
    assert list(tmp_path.iterdir()) == [mpiexec]


@pytest.mark.parametrize("ending", ["killed", pytest.param("exits", marks=slow)])
def test_ranks_end_with_their_owner(ending, tmp_path):
    """The owner finds stencil_nb only through `sys.path`, and its ranks must too."""
    marker = tmp_path / "waiting"
    code = (
        f"import sys; sys.path[:0] = {[str(ROOT), str(ROOT / 'tests')]}\n{IMPORT}"
        "from support.rank_functions import wait_for_ever\n"
        "ranks = cluster.ranks_for(2); print(ranks.pids[0], flush=True)\n"
        f"if input() == 'killed': ranks.call(wait_for_ever, [({str(marker)!r},), ()])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "PYTHONPATH": ""}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=environment, **pipes) as owner:
        try:
            processes, folder = processes_and_folder(int(owner.stdout.readline()))
            print(ending, file=owner.stdin, flush=True)
            assert eventually(marker.exists) if ending == "killed" else owner.wait(60) == 0
        finally:
            owner.kill()
    assert len(processes) >= 6
    assert have_ended(processes)
    assert not folder.exists()


def test_a_notebooks_kernel_starts_ranks_quietly_and_can_be_interrupted(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel(cwd=str(tmp_path))

    def printed_by(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        assert {message["msg_type"] for message in messages} <= {"status", "execute_input", "stream"}
        return "".join(message["content"].get("text", "") for message in messages)

    try:
        pid = int(printed_by(f"{IMPORT}ranks = cluster.ranks_for(2); print(ranks.pids[0])"))
        processes, _ = processes_and_folder(pid)
        manager.interrupt_kernel()
        assert printed_by("print(ranks.call(abs, [(-1,), (-2,)]))") == "[1, 2]\n"
        marker = tmp_path / "waiting"
        client.execute(
            f"import support.rank_functions as f; ranks.call(f.wait_for_ever, [({str(marker)!r},), ()])"
        )
        assert eventually(marker.exists)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
        assert have_ended(processes)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def users_cluster(tmp_path, monkeypatch):
    """Starts a cluster as a user would, with ipyparallel's usual hub, and names it in the variable."""
    cluster.stop()
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    with contextlib.ExitStack() as stack:

        def start(root=ROOT):
            theirs = ipyparallel.Cluster(
                engines="mpi",
                n=2,
                profile_dir=str(tmp_path / "profile_mine"),
                controller_ip="127.0.0.1",
                controller_location="127.0.0.1",
                controller_args=["--ping=300", "--HeartMonitor.max_heartmonitor_misses=1000"],
                log_level=50,
            )
            theirs.config.MPILauncher.mpi_cmd = [str(availability.mpiexec())]
            theirs.config.MPIEngineSetLauncher.stop_seconds_until_kill = 1
            theirs.config.MPIEngineSetLauncher.engine_args = ["--IPEngine.timeout=60"]
            paths = os.pathsep.join([str(root), str(ROOT / "tests")])
            theirs.config.MPIEngineSetLauncher.environment = {**launcher._NO_NETWORK, "PYTHONPATH": paths}
            stack.callback(end, theirs)
            client = stack.enter_context(theirs.start_and_connect_sync())
            client[:].apply_sync(process_main.unlink_shared_memory)
            monkeypatch.setenv("STENCIL_NB_CLUSTER", theirs.cluster_file)
            return theirs, client

        def end(theirs):
            cluster.stop()
            for process in set(psutil.Process().children(recursive=True)) - before:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            theirs.stop_cluster_sync()

        before = set(psutil.Process().children(recursive=True))
        monkeypatch.chdir(tmp_path)
        yield start


def test_a_users_cluster_is_used_and_never_stopped(users_cluster, monkeypatch):
    theirs, client = users_cluster()
    for name in theirs.cluster_file, theirs.controller.connection_files["client"], "mine":
        monkeypatch.setenv("STENCIL_NB_CLUSTER", name)
        assert cluster.rank_count(None) == 2
        ranks = cluster.ranks_for(None)
        assert ranks.call(place_and_total, [(1,), (2,)]) == [(r, 2, ranks.pids[r], 3) for r in range(2)]
    with pytest.raises(TargetError, match=r"mpi:100 does not fit.*size 2"):
        cluster.ranks_for(100)
    assert cluster.ranks_for(2) is ranks

    def hub_has_dropped(session):
        return not client.db_query({"client_uuid": session}, ["msg_id"])

    assert client[0].apply_sync(abs, -1) == 1
    assert eventually(lambda: hub_has_dropped(ranks._engines._client.session.session))
    assert not hub_has_dropped(client.session.session)

    with pytest.raises(RankError, match=r"rank 0 raised ZeroDivisionError.*must be restarted"):
        ranks.call(fail_on, [(0, "raise")] * 2)
    with pytest.raises(RankError, match="must be restarted"):
        cluster.ranks_for(2)
    assert all(launcher._runs(psutil.Process(pid)) for pid in ranks.pids)
    assert client[0].apply_sync(abs, -2) == 2


@slow
def test_engines_are_ordered_by_rank_and_a_dead_one_is_named(users_cluster, monkeypatch):
    users_cluster()
    registered = attached.AttachedEngines._registered
    monkeypatch.setattr(attached.AttachedEngines, "_registered", lambda self: registered(self)[::-1])
    first = cluster.ranks_for(2).pids
    monkeypatch.setattr(attached.AttachedEngines, "_registered", registered)
    cluster.stop()
    ranks = cluster.ranks_for(2)
    assert ranks.pids == first
    with pytest.raises(RankError, match=r"^rank 1 died.*must be restarted"):
        ranks.call(fail_on, [(1, "die")] * 2)


@slow
def test_a_silent_controller_is_no_hang(users_cluster, monkeypatch):
    theirs, _ = users_cluster()
    ranks = cluster.ranks_for(2)
    monkeypatch.setattr(attached, "_HUB_SECONDS", 2)
    monkeypatch.setattr(ranks._engines, "_timeout", 2)
    theirs.controller.process.send_signal(signal.SIGSTOP)
    with pytest.raises(RankError, match="controller does not answer"):
        ranks.call(wait_for_ever, [(), ()])
    with pytest.raises(RankError, match="controller does not answer"):
        cluster.ranks_for(2)


@slow
def test_a_cluster_with_another_version_is_refused(users_cluster, tmp_path):
    other = shutil.copytree(ROOT / "stencil_nb", tmp_path / "other/stencil_nb")
    (other / "newer.py").write_text("FEATURE = 1\n")
    users_cluster(other.parent)
    with pytest.raises(RankError, match="another version of stencil_nb"):
        cluster.ranks_for(None)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(None, "neither a file nor a profile"), ([1], "neither a cluster file"), ({}, "neither a cluster file")],
)
def test_a_name_that_is_no_cluster_is_refused(content, reason, tmp_path, monkeypatch):
    path = tmp_path / "cluster.json"
    if content is not None:
        path.write_text(json.dumps(content))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("STENCIL_NB_CLUSTER", str(path))
    with pytest.raises(RankError, match=reason):
        cluster.ranks_for(None)
