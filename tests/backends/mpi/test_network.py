"""Ranks on separate hosts, which talk over TCP only: slow and cut links, lost ranks, and Slurm."""

import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from support.hosts import ADDRESSES, NODES, cluster_in, eventually, launcher, need
from support.oracle import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mpi")]
SCRIPTS = Path(__file__).with_name("scripts")
ENDLESS = """
import os, pathlib, sys
import numpy as np, stencil_nb
from stencil_nb import distributed

@stencil_nb.stencil(strict=True)
def smooth(u, steps):
    for n in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])

u = distributed.full((60, 40), 1.0)
smooth(u, 5)
distributed.save("u.npy", u)
u += 1
smooth(u, 5)
pathlib.Path(f"rank{distributed.rank()}.pid").write_text(str(os.getpid()))
"""
IN_A_NOTEBOOK = """
import pathlib
import numpy as np, stencil_nb
from stencil_nb.compile.backends.mpi.notebook import cluster

def mark():
    for rank, pid in enumerate(cluster.ranks_for(2).pids):
        pathlib.Path(f"rank{rank}.pid").write_text(str(pid))

u = np.ones((60, 40))
cell = "u += 1\\nmark()\\nfor n in range(10**15):\\n    u[1:-1] = 0.5 * (u[2:] + u[:-2])"
try:
    stencil_nb.run(cell, {"u": u, "mark": mark}, "mpi:2")
except ValueError as error:
    print(type(error).__name__, error, "unchanged" * bool((u == 1).all()))
"""
SILENCE = r"rank \d on node\d is frozen, dead or cut off: rank \d on node\d has heard nothing from it for 4 s"


@pytest.fixture
def hosts(tmp_path_factory):
    """The folder has a short name, because it holds sockets."""
    with cluster_in(tmp_path_factory.mktemp("h")) as made:
        yield made


def pid_of(hosts, rank):
    path = hosts.folder / f"rank{rank}.pid"
    assert eventually(lambda: path.exists() and path.read_text()), hosts.log("job")
    return int(path.read_text())


def inflict(hosts, fault):
    """On rank 1, once both ranks are under way."""
    pid_of(hosts, 0)
    pid, before = pid_of(hosts, 1), hosts.bytes_received("node2")
    assert eventually(lambda: hosts.bytes_received("node2") > before + 100_000)
    if fault.startswith("SIG"):
        os.kill(pid, signal.Signals[fault])
    else:
        hosts.cut("node2", *fault.split("+"))


def attach(hosts, count):
    """An ipyparallel cluster, started as a batch job would start it."""
    hosts.start(
        "login", f"{sys.executable} -m ipyparallel.controller --nodb --ip={ADDRESSES['login']}", "hub"
    )
    assert eventually((hosts.folder / "profile_default/security/ipcontroller-engine.json").exists)
    options = "--mpi --IPEngine.timeout=120 --HistoryManager.enabled=False"
    hosts.start("login", f"{hosts.mpiexec(count)} -m ipyparallel.engine {options}", "engines")
    assert eventually(lambda: hosts.log("hub").count("Engine Connected") == count), hosts.log("engines")
    hosts.environment["STENCIL_NB_CLUSTER"] = "default"


@pytest.mark.parametrize(("count", "delay"), [(3, 0), (2, 5)])
def test_a_script_over_tcp(count, delay, hosts):
    if delay:
        hosts.delay("node2", delay)
    timing = (
        "from mpi4py import MPI; world, start = MPI.COMM_WORLD, MPI.Wtime()\n"
        "for _ in range(10): world.Barrier()\n"
        f"assert MPI.Wtime() - start > {5e-3 * delay}"
    )
    assert hosts.run(f"{hosts.mpiexec(count)} -c {shlex.quote(timing)}") == (0, "")
    parts = ["making", "kernels", "outside_kernels"]
    status, said = hosts.run(f"{hosts.mpiexec(count)} {SCRIPTS}/distributed_arrays.py . {' '.join(parts)}")
    assert (status, said.split()) == (0, parts), said
    assert hosts.bytes_received("node2") > 20_000


def test_a_notebook_over_tcp(hosts):
    hosts.delay("node2", 1)
    attach(hosts, 2)
    code = (
        "from support.cases import CASES, WORKLOADS, check\n"
        "for path in [path for path in CASES if path.parent.name == 'basic'] + WORKLOADS:\n"
        "    assert check(path, 'mpi:2', **{'size': (21, 5)} if path in WORKLOADS else {}).target == 'mpi:2'"
    )
    assert hosts.run(f"{sys.executable} -c {shlex.quote(code)}", 1500) == (0, "")
    assert hosts.bytes_received("node2") > 20_000


@pytest.mark.parametrize(
    ("fault", "work"),
    [
        ("fabric", "smooth(u, 10**15)"),
        ("fabric+control", "smooth(u, 10**15)"),
        ("SIGSTOP", "smooth(u, 10**15)"),
        ("SIGKILL", "smooth(u, 10**15)"),
        ("fabric", "while True: distributed.save('u.npy', u - 1)"),
        ("SIGKILL", "while True: distributed.save('u.npy', u - 1)"),
    ],
)
def test_a_lost_rank_ends_a_script_and_spares_its_file(fault, work, hosts):
    hosts.environment["STENCIL_NB_RANK_TIMEOUT"] = "4"
    (hosts.folder / "endless.py").write_text(ENDLESS + work)
    job = hosts.start("login", f"{hosts.mpiexec(2)} endless.py", "job")
    ranks = [(pid_of(hosts, rank), NODES[rank]) for rank in range(2)]
    inflict(hosts, fault)
    assert eventually(lambda: not any(pid in hosts.pids(node) for pid, node in ranks), 40), hosts.log("job")
    assert fault == "SIGKILL" or eventually(lambda: re.search(SILENCE, hosts.log("job")), 10), hosts.log(
        "job"
    )
    if "control" not in fault:  # A launcher waits for a node that it cannot reach until TCP gives up.
        assert job.wait(40) != 0
    np.testing.assert_array_equal(np.load(hosts.folder / "u.npy"), np.ones((60, 40)))


def test_a_link_between_ranks_that_are_not_neighbours_is_watched_too(hosts):
    hosts.environment["STENCIL_NB_RANK_TIMEOUT"] = "4"
    (hosts.folder / "endless.py").write_text(f"{ENDLESS}while True: u.max()")
    places = "-host node1,node2,node3,node2"
    job = hosts.start("login", f"{launcher()} -n 4 {places} {sys.executable} endless.py", "job")
    for rank in range(4):
        pid_of(hosts, rank)
    hosts.separate("node1", "node3")
    assert job.wait(40) != 0
    assert re.search(SILENCE.replace(r"node\d", "node[13]"), hosts.log("job")), hosts.log("job")


@pytest.mark.parametrize("fault", ["fabric", "fabric+control", "SIGSTOP", "SIGKILL"])
def test_a_lost_rank_is_an_error_in_a_notebook(fault, hosts):
    attach(hosts, 2)
    hosts.environment["STENCIL_NB_RANK_TIMEOUT"] = "4"
    job = hosts.start("login", f"{sys.executable} -c {shlex.quote(IN_A_NOTEBOOK)}", "job")
    inflict(hosts, fault)
    assert job.wait(40) == 0
    cause = r"ranks? [\d, ]+ died" if fault == "SIGKILL" else SILENCE
    assert re.match(f"RankError.*{cause}.*must be restarted.* unchanged", hosts.log("job")), hosts.log("job")


SLURM = """ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/linear
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName=node[1-3] CPUs=64 State=IDLE
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(hosts):
    """A Slurm of the test's own, which has no use for the machine's control groups."""
    need("munged", "slurmctld", "slurmd", "sbatch")
    folder = hosts.folder
    (folder / "slurm.conf").write_text(SLURM.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(64))
    hosts.environment["SLURM_CONF"] = str(folder / "slurm.conf")
    (folder / "mpiexec").write_text(f'#!/bin/sh\nexec {launcher()} "$@"\n')
    (folder / "mpiexec").chmod(0o700)
    hosts.environment["PATH"] = f"{folder}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    for name in "HYDRA_LAUNCHER", "HYDRA_LAUNCHER_EXEC", "OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent":
        del hosts.environment[name]
    files = " ".join(f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
    hosts.start("login", f"munged --foreground --force --socket={folder}/munge.socket {files}", "munge")
    assert eventually((folder / "munge.socket").exists), hosts.log("munge")
    hosts.start("login", "slurmctld -D", "slurmctld")
    for node in NODES:
        hosts.start(node, "slurmd -D", node)
    assert eventually(lambda: hosts.run("sinfo -h -o %T:%D")[1] == "idle:3\n", 60), hosts.log("node1")
    shutil.copytree(ROOT / "examples/slurm", folder, dirs_exist_ok=True)
    return hosts


def submit(hosts, *words):
    status, said = hosts.run(f"sbatch --wait --cpus-per-task=1 --output=job.log {' '.join(words)}", 100)
    assert said.startswith("Submitted"), said
    return status


def test_the_slurm_script(slurm):
    assert submit(slurm, "job.sh heat.py") == 0, slurm.log("job")
    assert "2 ranks" in slurm.log("job")
    T = np.fromfunction(lambda i, j: i % 7 + j, (1000, 1000))
    for _ in range(100):
        T[1:-1] = 0.5 * (T[2:] + T[:-2])
    np.testing.assert_array_equal(np.load(slurm.folder / "T.npy"), T)
    assert slurm.bytes_received("node2") > 20_000


@pytest.mark.parametrize(
    ("work", "cause"),
    [("sys.exit('no input')", r"sys.exit\('no input'\)"), ("os.kill(os.getpid(), 19)", SILENCE)],
)
def test_a_failure_ends_a_slurm_job(work, cause, slurm):
    slurm.environment["STENCIL_NB_RANK_TIMEOUT"] = "4"
    (slurm.folder / "failing.py").write_text(f"{ENDLESS}if distributed.rank(): {work}\nsmooth(u, 10**15)")
    assert submit(slurm, "job.sh failing.py") != 0
    assert re.search(cause, slurm.log("job")), slurm.log("job")
