"""A connection to ipyparallel's engines: what local ranks and a user's cluster have in common."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import ipyparallel
import zmq

from stencil_nb.compile.backends.mpi.availability import rank_timeout
from stencil_nb.compile.backends.mpi.notebook.messages import (
    ALARM,
    Identity,
    Raised,
    Request,
    identify,
    start_heartbeat,
)
from stencil_nb.compile.errors import RankError

_SECONDS_BETWEEN_CHECKS = 0.1
"""Each check takes a core from some rank, and so holds up all of them."""
_FIRST_CONTACT_SECONDS = 60
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _Client(ipyparallel.Client):
    alarm = ""

    def _dispatch_iopub(self, frames: list[zmq.Frame]) -> None:
        if frames[0].bytes != ALARM.encode():
            super()._dispatch_iopub(frames)
        elif not self.alarm:
            message = self.session.deserialize(
                self.session.feed_identities(frames, copy=False)[1], copy=False
            )
            self.alarm = message["content"]["cause"]

    def activate(self, *arguments: object, **options: object) -> None:
        """This would point the notebook's `%px` at the ranks."""

    def _stop_scheduling_tasks(self) -> None:
        """This would warn, whenever engines register out of order, about a scheduler that is never used."""


class Engines(ABC):
    advice: str
    """What the user needs to know after a failure."""

    def __init__(self) -> None:
        self.identities: list[Identity] = []
        self.addresses: list[str] = []
        self._client: Any = None
        self._timeout = rank_timeout()
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)

    @abstractmethod
    def open(self) -> None:
        """Afterwards, `identities` and `addresses` are in the order of the MPI ranks."""

    @abstractmethod
    def loss(self) -> str:
        """What has died, or nothing."""

    def start_heartbeat(self) -> None:
        """Until it beats, only a deadline can tell that the ranks cannot reach each other."""
        requests = [Request((start_heartbeat, (self._timeout,))) for _ in self.addresses]
        seconds = max(self._timeout, _FIRST_CONTACT_SECONDS)
        self.exchange(requests, _deadline(seconds, f"the ranks did not reach each other in {seconds:.0f} s"))

    def output(self) -> str:
        """The last lines that the ranks and their launcher printed, where those are known."""
        return ""

    def close(self) -> None:
        if self._client is not None:
            self._client.close(linger=0)
        self._context.destroy(linger=0)

    def exchange(self, requests: Sequence[Request], give_up: Callable[[], bool]) -> list[Any]:
        """One request for each engine. Raises at the first failure, since the rest may never answer."""
        replies = {
            self._send(request, address): rank
            for rank, (request, address) in enumerate(zip(requests, self.addresses, strict=True))
        }
        results: list[Any] = [None] * len(replies)
        while replies:
            if give_up():
                raise RankError("the ranks were told to stop before they had finished")
            done, _ = futures.wait(replies, _SECONDS_BETWEEN_CHECKS, futures.FIRST_COMPLETED)
            for reply in sorted(done, key=replies.__getitem__):
                rank = replies.pop(reply)
                results[rank] = self._receive(reply, rank)
            if not done:
                self._raise_on_loss()
        return results

    def _send(self, request: Request, address: str) -> Any:
        # A view would also wait for the engine's output, and keep every result.
        try:
            reply = self._client.send_apply_request(self._client._mux_stream, request, ident=address.encode())
        except (OSError, RuntimeError) as error:
            raise RankError("the connection to the ranks is closed") from error
        self._client.history.clear()
        return reply

    def _receive(self, reply: Any, rank: int) -> Any:
        payload = reply.result()
        if isinstance(payload, ipyparallel.RemoteError):  # The engine could not even import our package.
            result = Raised(f"{payload.ename}: {payload.evalue}", _COLOUR.sub("", payload.traceback or ""))
        elif isinstance(payload, Exception):
            result = Raised(f"{type(payload).__name__}: {payload}", "")
        else:
            result = payload.open()
        if not isinstance(result, Raised):
            return result
        # MPI may raise on one rank because another died.
        self._raise_on_loss()
        error = RankError(f"{'rank' if self.identities else 'engine'} {rank} raised {result.summary}")
        error.add_note(result.traceback.rstrip())
        raise error

    def _raise_on_loss(self) -> None:
        if loss := self.loss():
            raise RankError(loss)

    def _connect(self, connection: dict[str, Any], seconds: float, **options: str) -> None:
        self._client = _Client(connection, context=self._context, timeout=seconds, **options)

    def _registered(self) -> list[str]:
        return list(self._client._engines.copy().values())

    def _find_ranks(self, seconds: float) -> None:
        """An engine's number need not be its rank, so ask each."""
        self.addresses = self._registered()
        is_late = _deadline(
            seconds, f"the engines did not answer in {seconds:.0f} s, and may be busy or stuck"
        )
        found = self.exchange([Request((identify, ())) for _ in self.addresses], is_late)
        places = sorted((engine.rank, engine.world_size) for engine in found)
        if places != [(rank, len(found)) for rank in range(len(found))]:
            listed = ", ".join(f"{rank} of {size}" for rank, size in places[:8])
            raise RankError(
                f"the engines are not one whole MPI world (their ranks are {listed}): they must all be "
                "running, started by one mpiexec that belongs to the MPI library that mpi4py loads"
            )
        order = sorted(range(len(found)), key=lambda index: found[index].rank)
        self.addresses = [self.addresses[index] for index in order]
        self.identities = [found[index] for index in order]


def _deadline(seconds: float, complaint: str) -> Callable[[], bool]:
    end = time.monotonic() + seconds

    def is_late() -> bool:
        if time.monotonic() > end:
            raise RankError(complaint)
        return False

    return is_late


def deaths(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))} died" if ranks else ""
