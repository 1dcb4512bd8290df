"""The ranks behind `-t mpi:N`. They are kept between cells, and replaced when they fail."""

import atexit
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from stencil_nb.compile.backends.mpi.availability import (
    CLUSTER_VARIABLE,
    MOST_LOCAL_RANKS,
    named_cluster,
    obstacle,
    rank_timeout,
)
from stencil_nb.compile.errors import RankError, TargetError
from stencil_nb.system.machine import usable_cores

if TYPE_CHECKING:
    from stencil_nb.compile.backends.mpi.notebook.engines import Engines

__all__ = ["RankError", "Ranks", "rank_count", "ranks_for", "stop"]


class Ranks:
    """One MPI world, which runs one call at a time."""

    def __init__(self, engines: "Engines", cluster: str) -> None:
        self.pids = tuple(engine.pid for engine in engines.identities)
        self.count = len(self.pids)
        self._engines = engines
        self._cluster = cluster
        self._owner = os.getpid()
        self._call_lock = threading.Lock()
        self._stopped = threading.Lock()
        self._why_stopped = "these ranks have been stopped, and the arrays that they held are lost"

    @property
    def is_alive(self) -> bool:
        return self._owner == os.getpid() and not self._stopped.locked() and not self._engines.loss()

    @property
    def is_stopped(self) -> bool:
        return self._stopped.locked()

    def call(
        self,
        function: Callable[..., Any],
        arguments: Sequence[tuple[Any, ...]],
        give_up: Callable[[], bool] = lambda: False,
    ) -> list[Any]:
        """The results of `function(*arguments[rank])` on each rank, which must be able to import it.

        Arrays arrive writeable, both ways. Contiguous ones are sent from where they lie, so they must not
        change during the call. Once the arguments are pickled, any exception is the end of these ranks.
        It then comes as a `RankError`, so that nobody takes it for one that leaves their arrays intact.
        """
        from stencil_nb.compile.backends.mpi.notebook.messages import Request

        if self._owner != os.getpid():
            raise RankError("these ranks belong to the process that this one was forked from")
        if len(arguments) != self.count:
            raise ValueError(f"{self.count} ranks need as many tuples of arguments, and not {len(arguments)}")
        requests = [Request((function, own)) for own in arguments]
        with self._call_lock:
            if self.is_stopped:
                raise RankError(self._why_stopped)
            try:
                return self._engines.exchange(requests, lambda: self.is_stopped or give_up())
            except RankError as error:
                self._stop(str(error))
                error.args = (self._why_stopped,)
                raise
            except Exception as error:
                self._stop(f"{_described(error)} was raised in this process while it waited for the ranks")
                raise RankError(self._why_stopped) from error
            except BaseException:
                self._stop()
                raise

    def _stop(self, cause: str = "") -> None:
        if self._stopped.acquire(blocking=False):
            try:
                if cause:  # Closing removes the output.
                    engines = self._engines
                    self._why_stopped = f"{cause.removesuffix('.')}. {engines.advice}{engines.output()}"
            finally:
                self._engines.close()


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


_lock = threading.RLock()
_running: Ranks | None = None
_inherited: list[Ranks | None] = []


def ranks_for(count: int | None) -> Ranks:
    """No count means all of the user's cluster, or else a local rank for each core."""
    global _running
    if reason := obstacle("" if count is None else str(count)):
        raise TargetError(reason)
    rank_timeout()  # A bad setting is no failure of the ranks.
    cluster = named_cluster()
    wanted = count if cluster else rank_count(count)
    with _lock:
        ranks = _running
        fits = ranks and ranks._cluster == cluster and (cluster or ranks.count == wanted)
        if not (ranks and fits and ranks.is_alive):
            if ranks:
                with ranks._call_lock:
                    # A run that still has arrays on them will ask why.
                    ranks._stop("" if ranks.is_stopped else ranks._engines.loss())
                    stop()
            ranks = _running = _start(cluster, wanted or 0)
    if wanted not in (None, ranks.count):
        raise TargetError(
            f"mpi:{wanted} does not fit the cluster in {CLUSTER_VARIABLE}={cluster}, whose MPI world has "
            f"size {ranks.count}: use mpi or mpi:{ranks.count}, or unset the variable for local ranks"
        )
    return ranks


def rank_count(count: int | None) -> int:
    """How many ranks `ranks_for` gives. This may attach to a cluster, but starts nothing."""
    if count is not None:
        return count
    return ranks_for(None).count if named_cluster() else min(usable_cores(), MOST_LOCAL_RANKS)


def stop() -> None:
    """End the local ranks, or let go of the user's cluster."""
    global _running
    with _lock:
        ranks, _running = _running, None
        if ranks:
            ranks._stop()


def _start(cluster: str, count: int) -> Ranks:
    try:
        return _opened(cluster, count)
    except RankError:
        raise
    except Exception as error:
        # Any other kind would pass for a fault of the compiler, and the cell would run in NumPy.
        raise RankError(f"the ranks did not start: {_described(error)}") from error


def _opened(cluster: str, count: int) -> Ranks:
    from stencil_nb.compile.backends.mpi.notebook.attached import AttachedEngines
    from stencil_nb.compile.backends.mpi.notebook.launcher import LocalEngines

    engines = AttachedEngines(cluster) if cluster else LocalEngines(count)
    try:
        engines.open()
        engines.start_heartbeat()
        return Ranks(engines, cluster)
    except BaseException:
        engines.close()
        raise


def _disown() -> None:
    """The parent's ranks stay referenced, so that no finaliser touches their sockets."""
    global _lock, _running
    _inherited.append(_running)
    _lock, _running = threading.RLock(), None


atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
