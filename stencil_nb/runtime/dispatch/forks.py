"""A forked child has none of the threads of XLA or of a GPU's driver, and would wait for them for ever."""

import os

from stencil_nb.compile.errors import TargetError
from stencil_nb.runtime.session.targets import Target

_owners: dict[str, int] = {}


def claim(target: Target) -> None:
    """Note that this process uses the target. Raise if it was forked from one that did."""
    library = "" if target.is_emulated else target.device_library
    if library and _owners.setdefault(library, os.getpid()) != os.getpid():
        raise TargetError(
            f"{library} cannot run here, because this process was forked from one that had used it. "
            'Start processes with multiprocessing.get_context("spawn"), or use the target numba.'
        )
