"""Where compiled code is kept between processes."""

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


def cached(key: object, suffix: str, make: Callable[[], bytes]) -> bytes:
    """A cache that is read-only, full or damaged costs only a call of `make`."""
    path = cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.{suffix}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    made = make()
    with contextlib.suppress(OSError):
        save(path, hashlib.sha256(made).digest() + made)
    return made


def save(path: Path, contents: bytes) -> None:
    """Another process sees all of it or nothing."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(contents)
    os.replace(file.name, path)
