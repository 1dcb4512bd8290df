"""Where compiled code and timings are kept between processes."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

CACHE_VARIABLE = "STENCIL_NB_CACHE"


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("stencil_nb"))


def recall(key: object, suffix: str) -> bytes | None:
    """None also where the file is damaged."""
    with contextlib.suppress(OSError):
        stored = _path(key, suffix).read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def remember(key: object, suffix: str, contents: bytes) -> None:
    """Unless the cache is read-only or full."""
    with contextlib.suppress(OSError):
        save(_path(key, suffix), hashlib.sha256(contents).digest() + contents)


def cached(key: object, suffix: str, make: Callable[[], bytes]) -> bytes:
    if (contents := recall(key, suffix)) is None:
        remember(key, suffix, contents := make())
    return contents


def _path(key: object, suffix: str) -> Path:
    return cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.{suffix}"


def save(path: Path, contents: bytes) -> None:
    """Another process sees all of it or nothing."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(contents)
    os.replace(file.name, path)
