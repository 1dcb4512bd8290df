"""Compile unchanged NumPy code to fused, threaded kernels.

The names listed in `__all__` are the public interface. Every submodule is private.
"""

import importlib
from typing import Any

from stencil_nb.compile.errors import CompileError
from stencil_nb.runtime.api import run, stencil
from stencil_nb.runtime.comparing.running import compare
from stencil_nb.runtime.report import Report
from stencil_nb.runtime.targets import targets
from stencil_nb.runtime.to_jax import to_jax

__all__ = ["CompileError", "Report", "compare", "run", "stencil", "targets", "to_jax"]


def load_ipython_extension(shell: Any) -> None:
    """Register `%%stencil`. IPython calls this for `%load_ext stencil_nb`."""
    shell.register_magics(importlib.import_module("stencil_nb.magics").StencilMagics)
