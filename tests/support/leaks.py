"""Count what a process holds, to show that many runs leave nothing behind."""

import gc
import linecache
import mmap
import sys
import threading
from pathlib import Path

_ALLOWED = {"objects": 200, "texts": 0, "modules": 0, "threads": 0, "resident bytes": 8 << 20}


def census():
    gc.collect()
    statistics = Path("/proc/self/statm")
    pages = int(statistics.read_text().split()[1]) if statistics.exists() else 0
    counts = len(gc.get_objects()), len(linecache.cache), len(sys.modules), threading.active_count()
    return dict(zip(_ALLOWED, (*counts, pages * mmap.PAGESIZE), strict=True))


def growth(action, settling=50):
    """Over a thousand calls, after some that fill the caches."""
    for number in range(settling):
        action(number)
    before = census()
    for number in range(settling, settling + 1000):
        action(number)
    return {name: count - before[name] for name, count in census().items()}


def assert_flat(action, settling=50):
    grown = growth(action, settling)
    if grown["resident bytes"] > _ALLOWED["resident bytes"]:
        # The system also moves this figure, as by merging earlier tests' pages. A leak would show again.
        grown["resident bytes"] = growth(action, settling + 1000)["resident bytes"]
    assert all(more <= _ALLOWED[name] for name, more in grown.items()), grown
