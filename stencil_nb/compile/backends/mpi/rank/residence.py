"""Which of a rank's arrays have copies on its GPU. The copies outlast a launch, and the next one finds them.

Code that touches a rank's memory on the host calls `fetch` first. On CPU ranks there is nothing to fetch.
"""

import contextlib
import weakref
from typing import NamedTuple

import numpy as np

from stencil_nb.compile.backends.mirrors import Mirror, Mirrors
from stencil_nb.compile.ir.nodes import Buffer

mirrors = Mirrors(contextlib.nullcontext)
mirrors.is_watched = True  # A rank also sends elements that it never touches, so arrays go up whole.
_outdated: weakref.WeakSet[Mirror] = weakref.WeakSet()


class Roles(NamedTuple):
    """Who uses the inputs of a rank's launch."""

    written: set[Buffer]
    shared_with_host: set[Buffer]
    """The rank's Python may read and write these between two batches, as it does a log. None has halos."""
    lent: set[Buffer]
    """A script has views of these, and so needs no `fetch` to read or write them."""


def fetch(array: np.ndarray, may_write: bool = True) -> None:
    if mirrors:
        mirrors.download(array)
        _outdated.update(mirrors.meeting(array) if may_write else ())


def forget_if_outdated(array: np.ndarray) -> None:
    """Before a launch, so that it uploads what the host may have written."""
    for mirror in _outdated.intersection(mirrors.meeting(array)):
        mirrors.download(array)
        mirrors.forget(mirror)


def picked(memory: np.ndarray, indices: list[np.ndarray]) -> np.ndarray:
    """`memory[np.ix_(*indices)]`, with no more transferred. A copy on the GPU is of a range of planes."""
    match [mirror for mirror in mirrors.meeting(memory) if mirror.dirty]:
        case [Mirror(device=device, bounds=(low, high)) as mirror] if device and indices:
            first, planes = ((each // memory[0].nbytes) for each in (low - memory.ctypes.data, high - low))
            key = np.ix_(indices[0] - first, *indices[1:])
            found = device.inspect(mirror.data, (planes, *memory.shape[1:]), memory.dtype, lambda a: a[key])
            return found if isinstance(found, np.ndarray) else found.get()
    fetch(memory, may_write=False)
    return memory[np.ix_(*indices)]
