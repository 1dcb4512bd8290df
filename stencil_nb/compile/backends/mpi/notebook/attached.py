"""The engines of a cluster that the user started, which are used and never stopped."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ipyparallel

from stencil_nb.compile.backends.mpi.availability import CLUSTER_VARIABLE
from stencil_nb.compile.backends.mpi.notebook.engines import Engines, deaths
from stencil_nb.compile.backends.mpi.notebook.messages import Request, version
from stencil_nb.compile.errors import RankError

_HUB_SECONDS = 10
_ENGINE_SECONDS = 60
_TENDING_SECONDS = 0.5

_spoiled: set[str] = set()
"""Engines that were left in the middle of a call, and may wait in MPI for ever."""


class AttachedEngines(Engines):
    advice = f"The cluster in {CLUSTER_VARIABLE} is left as it is, and must be restarted before the next run."

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._closed = threading.Event()
        self._asked_at: float | None = None
        self._sent: list[str] = []
        self._answered: list[str] = []

    def open(self) -> None:
        try:
            self._connect(_connection(self._name), _HUB_SECONDS)
            threading.Thread(target=self._tend_hub, name="stencil_nb hub", daemon=True).start()
            if not self._registered():
                raise RankError("it has no engines yet")
            if _spoiled.intersection(self._registered()):
                raise RankError("a run failed on it, so it must be restarted")
            self._find_ranks(_ENGINE_SECONDS)
            self._check_versions()
        except (OSError, ValueError, KeyError, TypeError) as error:
            reason = "its controller does not answer" if isinstance(error, TimeoutError) else error
            failure = RankError(f"cannot use the cluster in {CLUSTER_VARIABLE}={self._name}: {reason}")
            for note in getattr(error, "__notes__", ()):
                failure.add_note(note)
            raise failure from None

    def loss(self) -> str:
        asked_at, registered = self._asked_at, set(self._registered())
        if self._client._closed or (asked_at and time.monotonic() - asked_at > self._timeout):
            return "the cluster's controller does not answer"
        gone = [rank for rank, address in enumerate(self.addresses) if address not in registered]
        return self._client.alarm or deaths(gone)

    def close(self) -> None:
        self._closed.set()
        super().close()

    def exchange(self, requests: Sequence[Request], give_up: Callable[[], bool]) -> list[Any]:
        try:
            results = super().exchange(requests, give_up)
        except BaseException:
            if self.identities:
                _spoiled.update(self.addresses)
            raise
        self._answered.extend(self._sent)
        self._sent.clear()
        return results

    def _send(self, request: Request, address: str) -> Any:
        reply = super()._send(request, address)
        self._sent.append(reply.msg_id)
        return reply

    def _check_versions(self) -> None:
        for engine in self.identities:
            if engine.version != version():
                raise RankError(
                    f"rank {engine.rank} on {engine.host} has another version of stencil_nb, in "
                    f"{engine.package}: "
                    "install the same one for the engines and for this process, and restart both"
                )

    def _tend_hub(self) -> None:
        """Notice when the hub is gone, and have it drop its copies of our arguments and results."""
        while not self._closed.wait(_TENDING_SECONDS):
            self._asked_at = time.monotonic()
            calls = self._answered[:]
            try:
                # The hub refuses while its records lag behind the replies, so try again later.
                with contextlib.suppress(ipyparallel.RemoteError):
                    self._client.queue_status()
                    if calls:
                        self._client.purge_hub_results(calls)
                        del self._answered[: len(calls)]
            except (OSError, RuntimeError):
                return
            self._asked_at = None


def _connection(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    content = json.loads((path if path.is_file() else _profiles_file(name)).read_text())
    if isinstance(content, dict) and "cluster" in content:
        # `Cluster.from_file` would look for the cluster's processes, which may be on another machine.
        cluster = content["cluster"]
        stem = "-".join(filter(None, ("ipcontroller", cluster["cluster_id"], "client.json")))
        content = json.loads(Path(cluster["profile_dir"], "security", stem).read_text())
    if not (isinstance(content, dict) and {"interface", "task_scheme", "key"} <= content.keys()):
        raise RankError("that is neither a cluster file nor a client's connection file")
    return content


def _profiles_file(profile: str) -> Path:
    folder = Path(os.environ.get("IPYTHONDIR") or "~/.ipython", f"profile_{profile}", "security").expanduser()
    if (plain := folder / "ipcontroller-client.json").is_file():
        return plain
    match sorted(folder.glob("ipcontroller-*-client.json")):
        case []:
            raise RankError("that is neither a file nor a profile with a running cluster")
        case [only]:
            return only
        case several:
            raise RankError(
                f"that profile has several clusters, so name one of {', '.join(map(str, several))}"
            )
