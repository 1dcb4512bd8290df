"""Compile unchanged NumPy code to fused, threaded kernels.

The names listed in `__all__` are the public interface, with the libraries in `_LIBRARIES`, which load on
first use. Every other submodule is private.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stencil_nb.compile.errors import CompileError
from stencil_nb.runtime.api import run, stencil
from stencil_nb.runtime.comparing.running import compare
from stencil_nb.runtime.dispatch.builds import warm_up_when_idle as _warm_up_when_idle
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.targets import targets
from stencil_nb.runtime.to_jax import to_jax

if TYPE_CHECKING:
    from stencil_nb import apps as apps
    from stencil_nb import distributed as distributed
    from stencil_nb import fd as fd
    from stencil_nb import lazy as lazy

__all__ = ["CompileError", "Report", "compare", "run", "stencil", "targets", "to_jax"]
_LIBRARIES = ("apps", "distributed", "fd", "lazy")


def __getattr__(name: str) -> ModuleType:
    if name not in _LIBRARIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LIBRARIES})


def load_ipython_extension(shell: Any) -> None:
    """Register `%%stencil`. IPython calls this for `%load_ext stencil_nb`."""
    shell.register_magics(importlib.import_module("stencil_nb.magics").StencilMagics)
    _warm_up_when_idle()
