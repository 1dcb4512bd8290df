"""The disk cache of compiled code and timings. When it is full, the least recently used entries go.

An entry is one file, named by its key, that is written whole or not at all and starts with a checksum. Any
trouble with a file or the folder is a miss. Entries are run as code, so only the user's own are read.

A key covers the generated source, the options, the versions and the processor. A file lock lets one process
compile for all. Windows has none, so there each process compiles for itself, as it does for XLA.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

CACHE_VARIABLE, LIMIT_VARIABLE = "STENCIL_NB_CACHE", "STENCIL_NB_CACHE_MB"
_DEFAULT_MEGABYTES = 512
_SHARE_LEFT_BY_A_TRIM = 0.8
_BLOCK = 4096
_USAGE = "stencil_nb.usage"
"""This file has a byte for each block that the entries take, so its length tells the cache's size."""
_LOCK_FILE = "stencil_nb.turns"
_ENTRY = re.compile(r"stencil_nb-[0-9a-f]{32}\..+")
_LONGEST_WAIT, _POLL_SECONDS = 20.0, 0.02


def cache_folder() -> Path:
    if named := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.expanduser(named))
    import platformdirs  # A bare checkout on a GPU node names its folder, and may lack this.

    with contextlib.suppress(RuntimeError):
        if (folder := Path(platformdirs.user_cache_dir("stencil_nb"))).is_absolute():
            return folder
    # A container's user may have no home.
    return Path(tempfile.gettempdir(), "stencil_nb" + ("" if sys.platform == "win32" else f"-{os.geteuid()}"))


def distrust(status: os.stat_result) -> str:
    """Why code must not be loaded from a file or a folder, or nothing. Windows does not tell."""
    if sys.platform == "win32":
        return ""
    if status.st_uid != os.geteuid():
        return "another user owns it"
    return "other users can write to it" if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else ""


def cache_get(key: object, suffix: str) -> bytes | None:
    """The entry's contents, or None if the entry is missing or damaged."""
    with contextlib.suppress(OSError):
        path = _private_folder() / _name(key, suffix)
        with path.open("rb") as file:
            # The folder may have been exchanged since it was looked at.
            stored = b"" if distrust(os.fstat(file.fileno())) else file.read()
        if stored[:32] == _checksum(path, stored[32:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return stored[32:]
    return None


def cache_put(key: object, suffix: str, contents: bytes) -> None:
    """Store an entry, unless the cache is read-only or full."""
    blocks, limit = _blocks(32 + len(contents)), _limit_in_blocks()
    if blocks <= limit:
        with contextlib.suppress(OSError):
            path = _private_folder(create=True) / _name(key, suffix)
            _save(path, _checksum(path, contents) + contents)
            _account(path.parent, blocks, limit)


def cached(key: object, suffix: str, make: Callable[[], bytes]) -> bytes:
    contents = cache_get(key, suffix)
    return made_once(key, suffix, make) if contents is None else contents


def made_once(key: object, suffix: str, make: Callable[[], bytes]) -> bytes:
    """After a miss. Of several processes that miss together, one makes the entry and the others wait."""
    with _locked(key):
        if (contents := cache_get(key, suffix)) is None:
            cache_put(key, suffix, contents := make())
    return contents


def _private_folder(create: bool = False) -> Path:
    folder = cache_folder()
    if create and not os.path.isdir(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if reason := distrust(folder.stat()):
        _warn(
            f"stencil_nb does not use its cache {folder}, because {reason}. "
            f"Make it yours with mode 700, or name another folder in {CACHE_VARIABLE}."
        )
        raise PermissionError(reason)
    return folder


@functools.cache
def _warn(message: str) -> None:
    """Log each message once. With `warnings`, a filter could raise an exception in the middle of a step."""
    logging.getLogger("stencil_nb").warning(message)


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _name(key: object, suffix: str) -> str:
    return f"stencil_nb-{_digest(key)}.{suffix}"


def _checksum(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def _save(path: Path, contents: bytes) -> None:
    """Write atomically: another process sees the whole file or none."""
    descriptor, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _limit_in_blocks() -> int:
    setting = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        _warn(f"{LIMIT_VARIABLE} must be a whole number, not {setting!r}. Using {_DEFAULT_MEGABYTES}.")
    return (int(setting) if setting.isdecimal() else _DEFAULT_MEGABYTES) * 10**6 // _BLOCK


def _account(folder: Path, blocks: int, limit: int) -> None:
    with open(folder / _USAGE, "ab", buffering=0, opener=_open_privately) as usage:
        usage.write(bytes(blocks))
        total = usage.tell()
        if total > limit or total == blocks:  # It is full, or nothing has been counted yet.
            usage.truncate(_trim(folder, int(_SHARE_LEFT_BY_A_TRIM * limit) if total > limit else limit))


def _trim(folder: Path, most: int) -> int:
    """Delete entries, the least recently used first, down to so many blocks. Return how many are left."""
    entries = []
    for path in folder.iterdir():
        if _ENTRY.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, _blocks(status.st_size), path))
    total = sum(blocks for _, blocks, _ in entries)
    for _, blocks, path in sorted(entries):
        if total > most:
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)
                total -= blocks
    return total


@contextlib.contextmanager
def _locked(key: object) -> Iterator[None]:
    """Lock a key against other processes. The lock only saves repeated work, so taking it may fail.

    Each key locks its own byte of one file. The system frees it when its holder dies, and a forked child
    does not inherit it. A holder that is suspended is not waited for long.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform != "win32" and _limit_in_blocks():
                path = _private_folder(create=True) / _LOCK_FILE
                file = stack.enter_context(open(path, "ab", opener=_open_privately))
                deadline = time.monotonic() + _LONGEST_WAIT
                while time.monotonic() < deadline:
                    with contextlib.suppress(BlockingIOError, PermissionError):
                        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(_digest(key)[:7], 16))
                        break
                    time.sleep(_POLL_SECONDS)
        yield
