"""Ranks that are lost take half-finished work with them, so the user's objects go back to before the run."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from stencil_nb.compile.errors import RankError
from stencil_nb.runtime.state.reach import Reach
from stencil_nb.runtime.state.snapshot import Snapshot
from stencil_nb.runtime.targets import Options


@contextlib.contextmanager
def undone_if_lost(options: Options, code: types.CodeType, namespace: dict[str, Any]) -> Iterator[None]:
    snapshot = Snapshot(Reach(code, namespace)) if options.has_remote_ranks else None
    try:
        yield
    except RankError as error:
        if snapshot:
            snapshot.restore()
            error.add_note("Your variables are as they were before this run.")
        raise
