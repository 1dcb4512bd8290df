"""A small cluster on this machine: a login node and compute nodes, each in network namespaces of its own.

A node has two links, as real ones do: `control0` for launchers and ipyparallel, and `fabric0` for MPI. It
shares no memory with the others. The bridges are in the login node, which has no route to anywhere else.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support.oracle import ROOT, usable

from stencil_nb.compile.backends.mpi.availability import mpiexec

NODES = "node1", "node2", "node3"
_NETWORKS = {"control": "192.0.2", "fabric": "198.51.100"}
ADDRESSES = {name: f"{_NETWORKS['control']}.{n}" for n, name in enumerate(("login", *NODES), 1)}
_ENTER = """#!/bin/sh
# As ssh does, run a command line on a host.
host=$1; shift
exec ip netns exec {prefix}-$host unshare --uts --ipc sh -c \
  "hostname $host && mount --bind {folder}/hosts /etc/hosts && mount -t tmpfs shm /dev/shm && $*"
"""


def need(*programs):
    """`make test-clusters` installs them, and sets CLUSTERS so that nothing is skipped in silence."""
    missing = [program for program in programs if not shutil.which(program)]
    if missing or sys.platform != "linux" or os.geteuid():
        (pytest.fail if os.environ.get("CLUSTERS") else pytest.skip)(f"needs root and {', '.join(programs)}")


def launcher():
    """One that can start ranks on other hosts."""
    return mpiexec().with_suffix(".hydra") if mpiexec().suffix == ".gforker" else mpiexec()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


class Hosts:
    def __init__(self, folder):
        self.folder, self._prefix = folder, f"stencil-{secrets.token_hex(3)}"
        self._made, self._started = [], []
        self._enter = folder / "enter"
        self._enter.write_text(_ENTER.format(prefix=self._prefix, folder=folder))
        self._enter.chmod(0o700)
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        self.environment = os.environ | {
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            "OMPI_MCA_hwloc_base_binding_policy": "none",
            "PRTE_MCA_hwloc_default_binding_policy": "none",
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
            "IPYTHONDIR": str(folder),
            "HYDRA_LAUNCHER": "rsh",
            "HYDRA_LAUNCHER_EXEC": str(self._enter),
            "UCX_TLS": "tcp,self",
            "UCX_NET_DEVICES": "fabric0",
            "OMPI_MCA_plm_rsh_agent": str(self._enter),
            "PRTE_MCA_plm_ssh_agent": str(self._enter),
            "OMPI_MCA_oob_tcp_if_include": "control0",
            "PRTE_MCA_oob_tcp_if_include": "control0",
            "OMPI_MCA_orte_tmpdir_base": str(folder),
            "PRTE_MCA_prte_tmpdir_base": str(folder),
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "tcp,self",
            "OMPI_MCA_btl_tcp_if_include": "fabric0",
        }

    def ip(self, host, words):
        command = ["ip", "-n", f"{self._prefix}-{host}", *words.split()]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def build(self):
        for number, host in enumerate(ADDRESSES, 1):
            subprocess.run(["ip", "netns", "add", f"{self._prefix}-{host}"], check=True)
            self._made.append(f"{self._prefix}-{host}")
            self.ip(host, "link set lo up")
            for network, subnet in _NETWORKS.items():
                if host == "login":
                    self.ip(host, f"link add name {network}0 type bridge")
                else:
                    peer = f"peer name {network}0 netns {self._prefix}-{host}"
                    self.ip("login", f"link add name {network}-{host} type veth {peer}")
                    self.ip("login", f"link set {network}-{host} master {network}0 up")
                self.ip(host, f"address add {subnet}.{number}/24 dev {network}0")
                self.ip(host, f"link set {network}0 up")

    def cut(self, host, *networks):
        """At the switch, so that packets vanish and neither end is told."""
        for network in networks:
            self.ip("login", f"link set {network}-{host} nomaster")

    def separate(self, *hosts):
        """They lose the fabric between them, and keep it to the others."""
        for host in hosts:
            self.ip("login", f"link set fabric-{host} type bridge_slave isolated on")

    def delay(self, host, milliseconds):
        """Of a node's fabric link, each way. Unlike netem, this needs no kernel module."""
        need("vde_switch", "wirefilter")
        self.ip("login", "link add name detour type bridge")
        self.ip("login", "link set detour up")
        self.ip("login", f"link set fabric-{host} master detour")
        for tap, bridge in ("near", "detour"), ("far", "fabric0"):
            self.ip("login", f"tuntap add name {tap} mode tap")
            self.ip("login", f"link set {tap} master {bridge} up")
        wire = self.folder / "wire"
        self.start("login", f"vde_switch --hub --tap near --sock {wire}", "switch", stdin=subprocess.PIPE)
        assert eventually((wire / "ctl").exists)
        self.start(
            "login", f"wirefilter -v {wire}:tap://far -d {milliseconds}", "wire", stdin=subprocess.PIPE
        )

    def bytes_received(self, host):
        return int(self.ip(host, "-s link show fabric0").splitlines()[3].split()[0])

    def start(self, host, line, log, stdin=subprocess.DEVNULL):
        with (self.folder / f"{log}.log").open("w") as file:
            streams = {"stdin": stdin, "stdout": file, "stderr": subprocess.STDOUT}
            command = [self._enter, host, f"exec {line}"]
            self._started.append(subprocess.Popen(command, env=self.environment, cwd=self.folder, **streams))
        return self._started[-1]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def run(self, line, seconds=600):
        """On the login node. Gives the status and the output."""
        return self.start("login", line, "run").wait(seconds), self.log("run")

    def mpiexec(self, count):
        return f"{launcher()} -n {count} -host {','.join(NODES[:count])} {sys.executable}"

    def pids(self, host):
        listed = subprocess.check_output(["ip", "netns", "pids", f"{self._prefix}-{host}"])
        return list(map(int, listed.split()))

    def dismantle(self):
        for namespace in self._made:
            while pids := self.pids(namespace.removeprefix(f"{self._prefix}-")):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.05)
        for process in self._started:
            process.communicate()
        for namespace in self._made:
            subprocess.run(["ip", "netns", "delete", namespace], check=True)


@contextlib.contextmanager
def cluster_in(folder):
    usable("mpi:2")
    need("ip", "unshare")
    hosts = Hosts(folder)
    try:
        try:
            hosts.build()
        except subprocess.CalledProcessError:
            pytest.skip("this machine makes no network namespaces")
        yield hosts
    finally:
        hosts.dismantle()
