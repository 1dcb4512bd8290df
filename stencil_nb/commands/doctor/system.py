"""The processor, the threads and the folder for compiled code."""

import contextlib
import os
import platform
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stencil_nb.commands import shell
from stencil_nb.commands.doctor.finding import Finding, Verdict
from stencil_nb.system import rates
from stencil_nb.system.cache import CACHE_VARIABLE, cache_folder
from stencil_nb.system.machine import caches, default_threads, thread_limit, usable_cores

_LEAST_FREE_BYTES = 16 << 20


def check() -> Iterator[Finding]:
    sizes = ", ".join(f"{cache.size >> 10:,}" for cache in caches())
    yield Finding(Verdict.FINE, "system", f"{platform.platform()}, with data caches of {sizes} KiB")
    usable, total = usable_cores(), os.cpu_count() or 1
    limit = ", without efficiency cores or any that are denied to this process" if usable < total else ""
    threads = default_threads()
    limit = f", as {thread_limit()[1]} asks" if threads < usable else limit
    yield Finding(Verdict.FINE, "threads", f"{threads} on {total} logical processors{limit}")
    yield _cache()


def speeds() -> Finding:
    """After the trial of `numba`, which measures them."""
    known, measured = rates.known(), rates.measurements()
    figures = {
        "arithmetic": f"{known.arithmetic / 8e9:.0f} G operations/s from the first cache",
        "last_cache": f"{known.last_cache / 1e9:.0f} GB/s from the last cache",
        "usable_cache": f"{known.usable_cache * caches()[-1].size / 2**20:.0f} MiB of it usable",
        "memory": f"{known.memory / 1e9:.0f} GB/s from memory",
        "handovers": f"{1e9 / known.handovers:.0f} ns to another core",
    }
    text = "\n".join(figure + " (assumed)" * (name not in measured) for name, figure in figures.items())
    return Finding(Verdict.FINE, "one core", text)


def _cache() -> Finding:
    folder = cache_folder()
    elsewhere = shell.setting(CACHE_VARIABLE, _other_folder(folder))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"stencil_nb")
        free = shutil.disk_usage(folder).free
    except OSError as error:
        text = f"cannot write in {folder} ({error.strerror}), so every process compiles afresh"
        return Finding(Verdict.FAULT, "cache", text, elsewhere)
    if free < _LEAST_FREE_BYTES:
        text = f"the disk of {folder} has only {free / 1e6:.1f} MB free: make room, or use another"
        return Finding(Verdict.FAULT, "cache", text, elsewhere)
    if sys.platform != "win32":
        status = folder.stat()
        is_mine = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
        if not is_mine or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            text = f"other users can write in {folder}, so its code cannot be trusted"
            mend = shell.command("chmod", "700", folder) if is_mine else elsewhere
            return Finding(Verdict.FAULT, "cache", text, mend)
    return Finding(Verdict.FINE, "cache", f"{_bytes_in(folder) / 1e6:.1f} MB in {folder}")


def _other_folder(folder: Path) -> Path:
    """Off the home folder's disk where the cache is on that now, since a quota is the usual trouble."""
    home = Path(os.path.expanduser("~"))
    if folder.is_relative_to(home) or not os.access(home, os.W_OK):
        return Path(tempfile.gettempdir(), f"stencil_nb-{home.name}")
    return home / ".stencil_nb"


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):  # Another process may have removed it.
            total += path.stat().st_size
    return total
