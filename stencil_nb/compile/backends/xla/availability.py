"""Which of JAX's platforms this machine has. JAX is slow to import, so that is put off where it can be."""

import functools
import importlib.util
import os
import sys
from typing import Any

_PLUGINS = {"gpu": "jax_plugins", "tpu": "libtpu"}
_INSTALL = {
    "gpu": 'run `pip install "jax[cuda13]"`, or its ROCm build',
    "tpu": 'run `pip install "jax[tpu]"` on a TPU machine',
}
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_SETTINGS = (_PREALLOCATE, "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


def obstacle(platform: str) -> str:
    """Why JAX cannot run there, or nothing. No platform means JAX's default."""
    if not importlib.util.find_spec("jax"):
        return "JAX is not installed: run `pip install jax`"
    if platform not in _PLUGINS:
        return ""
    if not importlib.util.find_spec(_PLUGINS[platform]):
        return f"JAX has no {platform.upper()} plugin: {_INSTALL[platform]}"
    try:
        local_devices(platform)
    except RuntimeError as error:
        return f"JAX finds no {platform.upper()} ({error})"
    return ""


def default_device() -> Any:
    """The device, or the name of a platform, that the user has set. None if they have not."""
    jax = sys.modules.get("jax")
    return jax and jax.default_device.value


def chosen_devices(platform: str) -> tuple[Any, ...]:
    """All of the platform's, unless the user has made one of them JAX's default device."""
    default = default_device()
    if default is None or isinstance(default, str):
        return local_devices(platform or default or "")
    return (default,) if not platform or default in local_devices(platform) else local_devices(platform)


@functools.cache
def local_devices(platform: str) -> tuple[Any, ...]:
    """Left to itself, JAX takes three quarters of a GPU's memory when it first looks for devices."""
    import jax

    if any(setting in os.environ for setting in _MEMORY_SETTINGS):
        return tuple(jax.local_devices(backend=platform or None))
    os.environ[_PREALLOCATE] = "false"
    try:
        return tuple(jax.local_devices(backend=platform or None))
    finally:
        del os.environ[_PREALLOCATE]
