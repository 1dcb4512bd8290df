"""Ranks on this machine: a controller and one mpiexec, each in a session of its own under a watchdog."""

import contextlib
import json
import logging
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from ipyparallel.cluster.launcher import LocalControllerLauncher, MPIEngineSetLauncher
from tornado.ioloop import IOLoop

from stencil_nb.compile.backends.mpi.availability import TIMEOUT_VARIABLE, mpiexec
from stencil_nb.compile.backends.mpi.notebook.engines import Engines, deaths
from stencil_nb.compile.backends.mpi.notebook.messages import PACKAGE, Request
from stencil_nb.compile.errors import RankError

_START_SECONDS = 120
_STOP_SECONDS = 10
_LAST_WORDS_SECONDS = 1
_POLL_SECONDS = 0.02
_OUTPUT_LINES = 30
_HEARTBEAT = re.compile(r"\[IPController\] .*heart")
"""The controller logs these whatever its level."""
_HERE = Path(__file__).absolute().parent
_CONTROLLER_OPTIONS = (
    "--ip=127.0.0.1",
    "--location=127.0.0.1",
    "--nodb",
    "--usethreads",
    "--scheme=pure",
    "--IPController.broadcast_scheduler_depth=0",
    f"--IPController.registration_timeout={_START_SECONDS}",
    # An engine counts as started at its first heartbeat. Its death is seen from its process instead.
    "--HeartMonitor.period=200",
    "--HeartMonitor.max_heartmonitor_misses=1000000000",
    "--log-level=ERROR",
)
_ENGINE_OPTIONS = (
    "--IPEngine.enable_nanny=False",
    "--IPEngine.max_heartbeat_misses=0",
    f"--IPEngine.timeout={_START_SECONDS}",
    f"--IPEngine.wait_for_url_file={_START_SECONDS}",
    "--HistoryManager.enabled=False",
    "--log-level=ERROR",
)
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
# Left alone, MPI's network libraries listen on every interface.
_NO_NETWORK = {
    "UCX_TLS": "self,sm",
    "FI_TCP_IFACE": _LOOPBACK,
    "FI_SOCKETS_IFACE": _LOOPBACK,
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}
# Open MPI would tie each rank's threads to a core, and refuse more ranks than cores, and a container's root.
_OPEN_MPI = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


class LocalEngines(Engines):
    advice = "The ranks are stopped, and the next run starts new ones."

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self._folder = Path(tempfile.mkdtemp(prefix="stencil_nb-ranks-"))
        # The launchers report to an event loop, which must not be the notebook's. This one never runs.
        self._loop = IOLoop(make_current=False)
        self._launchers: dict[str, Any] = {}
        self._processes: list[psutil.Process] = []
        self._controller: psutil.Process | None = None
        self._stopped_at: dict[str, float] = {}

    def open(self) -> None:
        try:
            self._launch()
            connection = self._wait_for(lambda: self._connection("client"))
            # Engines start beside the controller, and must not read a file that is half written.
            self._wait_for(lambda: self._connection("engine"))
            self._connection_file("engine").rename(self._folder / "engine.json")
            self._join(connection)
            self._find_ranks(_START_SECONDS)
            self._check_package()
            self._processes = [psutil.Process(engine.pid) for engine in self.identities]
        except (RankError, OSError, psutil.Error) as error:
            cause = error if isinstance(error, RankError) else f"{type(error).__name__}: {error}"
            failure = RankError(f"mpi:{self._count} did not start with {mpiexec()}: {cause}.{self.output()}")
            for note in getattr(error, "__notes__", ()):
                failure.add_note(note)
            raise failure from None

    def loss(self) -> str:
        dead = [rank for rank, process in enumerate(self._processes) if not _runs(process)]
        ended = (f"{name} ended" for name, launcher in self._launchers.items() if not _runs(launcher.process))
        return deaths(dead) or next(ended, "") or self._frozen() or getattr(self._client, "alarm", "")

    def _frozen(self) -> str:
        """The heartbeat needs a controller, and some rank that still listens."""
        named = {f"rank {rank}": process for rank, process in enumerate(self._processes)}
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._processes:
                self._controller = self._controller or self._launchers["the controller"].process.children()[0]
                named["the controller"] = self._controller
            now, stopped = time.monotonic(), (name for name in named if named[name].status() == "stopped")
            self._stopped_at = {name: self._stopped_at.get(name, now) for name in stopped}
        late = (name for name, since in self._stopped_at.items() if time.monotonic() > since + self._timeout)
        cause = f"has been frozen for {self._timeout:g} s, the limit in {TIMEOUT_VARIABLE}"
        return next((f"{name} {cause}" for name in late), "")

    def close(self) -> None:
        watchdogs = [launcher.process for launcher in self._launchers.values() if launcher.process]
        try:
            for watchdog in watchdogs:
                with contextlib.suppress(psutil.NoSuchProcess):
                    watchdog.terminate()
            for rank in self._processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    rank.kill()
            super().close()
            deadline = time.monotonic() + _STOP_SECONDS
            while any(map(_runs, watchdogs)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._loop.close()

    def _send(self, request: Request, address: str) -> Any:
        reply = super()._send(request, address)
        # The client keeps a reply until its output is complete, and these engines send none.
        reply.output.set_result(None)
        return reply

    def _launch(self) -> None:
        # Without -P, the modules beside a script would hide any others of the same name.
        python = [sys.executable, "-P"]
        watched = [*python, str(_HERE / "watchdog.py"), str(os.getpid()), str(self._folder)]
        role = [*python, str(_HERE / "process_main.py")]
        common = {
            "work_dir": str(self._folder),
            "profile_dir": str(self._folder),
            "environment": self._environment(),
            "loop": self._loop,
            "log": logging.Logger(__name__, logging.CRITICAL),
        }
        controller = self._launchers["the controller"] = LocalControllerLauncher(
            controller_cmd=[*watched, *role, "controller"],
            controller_args=list(_CONTROLLER_OPTIONS),
            **common,
        )
        controller.start()
        ranks = self._launchers["mpiexec"] = MPIEngineSetLauncher(
            mpi_cmd=[*watched, str(mpiexec())],
            engine_cmd=[*role, "engine"],
            engine_args=[f"--file={self._folder / 'engine.json'}", *_ENGINE_OPTIONS],
            **common,
        )
        ranks.start(self._count)

    def _environment(self) -> dict[str, str]:
        root = str(PACKAGE.parent)
        paths = [os.path.abspath(path) for path in sys.path]
        return {
            **{name: os.environ.get(name, value) for name, value in (_NO_NETWORK | _OPEN_MPI).items()},
            # A launcher that is killed leaves its files behind.
            "OMPI_MCA_orte_tmpdir_base": str(self._folder),
            "PRTE_MCA_prte_tmpdir_base": str(self._folder),
            "PYTHONPATH": os.pathsep.join(paths if root in paths else [root, *paths]),
            # mpiexec.gforker closes a rank's output at the first byte that is not ASCII.
            "PYTHONIOENCODING": "ascii:backslashreplace",
            # The user's own settings for ipyparallel are about other clusters.
            "IPYTHONDIR": str(self._folder),
            "IPP_CONNECTION_INFO": "",
        }

    def _join(self, connection: dict[str, Any]) -> None:
        """Connect, and wait for every engine."""
        self._connect(connection, _START_SECONDS, profile_dir=str(self._folder))
        self._wait_for(lambda: len(self._registered()) >= self._count)

    def _wait_for(self, attempt: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + _START_SECONDS
        while not (outcome := attempt()):
            self._raise_on_loss()
            if time.monotonic() > deadline:
                raise RankError(f"the ranks were not ready after {_START_SECONDS} s")
            time.sleep(_POLL_SECONDS)
        return outcome

    def _connection_file(self, kind: str) -> Path:
        return Path(self._launchers["the controller"].connection_files[kind])

    def _connection(self, kind: str) -> dict[str, Any] | None:
        try:
            return json.loads(self._connection_file(kind).read_text())
        except (FileNotFoundError, ValueError):
            return None

    def _check_package(self) -> None:
        theirs, ours = self.identities[0].package, os.path.realpath(PACKAGE)
        if theirs != ours:
            raise RankError(f"the ranks import {theirs}, which comes before {ours} on sys.path")

    def output(self) -> str:
        # A launcher says how a rank died just before it ends itself.
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        while not all(map(_runs, self._processes)) and time.monotonic() < deadline:
            if not _runs(self._launchers["mpiexec"].process):
                break
            time.sleep(_POLL_SECONDS)
        report = ""
        for name, launcher in self._launchers.items():
            with contextlib.suppress(OSError):
                lines = Path(launcher.output_file).read_text(errors="replace").strip().splitlines()
                if lines := [line for line in lines if not _HEARTBEAT.search(line)]:
                    report += "\n    ".join([f"\nOutput of {name}:", *lines[-_OUTPUT_LINES:]])
        if not report and not all(map(_runs, self._processes)):
            return "\nNothing was printed, as when the system kills a process for lack of memory."
        return report


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
