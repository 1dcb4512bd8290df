"""Keep Python's garbage collector out of compiling.

Compiling makes many small objects, which would set off a full collection. That goes through all of the user's
objects, and in a notebook takes as long as the compile. The threshold is the whole process's, so it is raised
only while we work, and one that the user sets meanwhile is kept.
"""

import contextlib
import gc
from collections.abc import Iterator

_RARELY = 100_003
"""New objects between two collections. No one else would choose this number."""
_before = [700]


def collect_rarely() -> bool:
    """Whether the threshold had to be raised."""
    threshold = gc.get_threshold()[0]
    if not 0 < threshold < _RARELY:
        return False
    _before[0] = threshold
    gc.set_threshold(_RARELY)
    return True


def collect_as_before() -> None:
    if gc.get_threshold()[0] == _RARELY:
        gc.set_threshold(_before[0])


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    is_raised = collect_rarely()
    try:
        yield
    finally:
        if is_raised:
            collect_as_before()
