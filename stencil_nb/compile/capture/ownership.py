"""Whether an array's memory is this process's own, or may be a file's or another process's too."""

import numpy as np

_PRIVATE_OWNERS = (bytes, bytearray)


def memory_owner(array: np.ndarray) -> object:
    """The object at the end of the chain of views: an array that owns its data, an `mmap`, and so on."""
    owner: object = array
    while True:
        if isinstance(owner, memoryview):
            inner = owner.obj
        elif isinstance(owner, np.ndarray) or hasattr(owner, "__array_interface__"):
            inner = getattr(owner, "base", None)  # `as_strided` puts an object of its own in the chain.
        else:
            return owner
        if inner is None:
            return owner
        owner = inner


def is_private(array: np.ndarray) -> bool:
    """False for a mapped file, for shared memory, and for any memory whose origin cannot be told."""
    owner = memory_owner(array)
    return owner.flags.owndata if isinstance(owner, np.ndarray) else type(owner) in _PRIVATE_OWNERS
