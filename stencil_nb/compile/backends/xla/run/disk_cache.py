"""Keep what XLA compiles in our cache.

JAX's own cache has no checksums, no limit and no atomic writes. So it gets a folder for one compile only,
which is filled from one of our entries and read back into it.
"""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from llvmlite import binding

from stencil_nb.system.cache import cache_get, cache_put
from stencil_nb.system.locks import COMPILER_LOCK


def compile_or_load(lowered: Any, options: dict[str, Any], platform: str) -> Any:
    """A cache that the user has set up for JAX is used instead."""
    with COMPILER_LOCK:
        features = binding.get_host_cpu_features().flatten()
        if not (jax.config.values["jax_compilation_cache_dir"] or _loads_noisily(platform, features)):
            # JAX tells versions and devices apart, but would load code for another processor.
            key = jax.__version__, features, options, lowered.as_text()
            # An error that is not the cache's comes again below.
            with contextlib.suppress(Exception), _unpacked(key) as folder, _configured(folder):
                return lowered.compile(options)
        return lowered.compile(options)


def _loads_noisily(platform: str, features: str) -> bool:
    """These releases print a false error for each kernel that they load on a processor with AVX-512."""
    return platform == "cpu" and "+avx512f" in features and (0, 8, 0) < jax.__version_info__ < (0, 10, 2)


@contextlib.contextmanager
def _unpacked(key: object) -> Iterator[Path]:
    files = pickle.loads(stored) if (stored := cache_get(key, "xla")) else {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for file, contents in files.items():
            (folder / file).write_bytes(contents)
        yield folder
        found = {path.name: path.read_bytes() for path in folder.iterdir()}
    if found != files:
        cache_put(key, "xla", pickle.dumps(found))


@contextlib.contextmanager
def _configured(folder: Path) -> Iterator[None]:
    ours = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": -1,
        "jax_persistent_cache_min_compile_time_secs": 0.0,
        "jax_persistent_cache_enable_xla_caches": "none",
        "jax_raise_persistent_cache_errors": True,
    }
    theirs = {name: getattr(jax.config, name) for name in ours}
    try:
        _configure(ours)
        yield
    finally:
        _configure(theirs)


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
