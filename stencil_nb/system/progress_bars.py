"""What has to be known of tqdm, which is never imported unless the user has."""

import io
import sys
from typing import Any


def is_progress_bar(value: object) -> bool:
    """Only tqdm's own classes count, since a subclass may do anything."""
    return type(value).__module__.startswith("tqdm.") and isinstance(value, sys.modules["tqdm.std"].tqdm)


def quiet_twin() -> Any:
    """A bar that shows nothing, on which to try a call."""
    return sys.modules["tqdm.std"].tqdm(file=io.StringIO(), disable=True)
