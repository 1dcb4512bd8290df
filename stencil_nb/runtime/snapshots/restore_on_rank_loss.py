"""Ranks that are lost take half-finished work with them, so the user's objects go back to before the run.

What the run shares with files, processes or other threads stays as it is, and the error says so.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from stencil_nb.compile.errors import RankError
from stencil_nb.runtime.reach.reachable import Reach
from stencil_nb.runtime.reach.sharing import SharedState, is_mapped_for_writing
from stencil_nb.runtime.session.targets import Target
from stencil_nb.runtime.snapshots.snapshot import Snapshot

_MOST_NAMED = 6


def undone_if_lost(
    target: Target, code: types.CodeType, namespace: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    return _undone_if_lost(code, namespace) if target.has_remote_ranks else contextlib.nullcontext()


@contextlib.contextmanager
def _undone_if_lost(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[None]:
    reach = Reach(code, namespace)
    snapshot = Snapshot(reach)
    shared = snapshot.leave_to(SharedState())
    try:
        yield
    except RankError as error:
        shared += snapshot.leave_to(SharedState())
        snapshot.restore()
        error.add_note(_what_was_put_back(reach, shared))
        raise


def _what_was_put_back(reach: Reach, shared: list[str]) -> str:
    mapped = [path for path, value in reach.found.values() if is_mapped_for_writing(value)]
    reasons = {
        "in a file or shared memory": mapped,
        "within reach of another thread or a signal handler": shared,
        "another library's object": list(reach.foreign),
    }
    kept = [f"{_listed(paths)} ({reason})" for reason, paths in reasons.items() if paths]
    if not kept:
        return "Your variables are as they were before this run."
    return (
        f"These were not put back, and keep what had reached them: {'; '.join(kept)}. "
        "Your other variables are as they were before this run."
    )


def _listed(paths: list[str]) -> str:
    paths = list(dict.fromkeys(paths))
    more = len(paths) - _MOST_NAMED
    return ", ".join(paths[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)
