"""The first cell of a lesson: how large its grids are, and where it runs."""

import os
from typing import TypeVar

from IPython.core.interactiveshell import InteractiveShell

from stencil_nb.runtime.session.targets import target_named

_Size = TypeVar("_Size")


def size(full: _Size, small: _Size) -> _Size:
    """`full`, or `small` where the environment has WORKSHOP_SMALL=1: for tests, and for slow machines."""
    return small if os.environ.get("WORKSHOP_SMALL", "0") not in ("", "0") else full


def available(target: str) -> bool:
    return not target_named(target).obstacle()


def choose_target() -> str:
    """Make a GPU the notebook's default target if there is one, or else Numba. WORKSHOP_TARGET overrides."""
    target = os.environ.get("WORKSHOP_TARGET") or next(filter(available, ["cupy", "jax:gpu"]), "numba")
    return _make_default(target)


def choose_gpu() -> str:
    """Make CUDA the default target: on a card, or else emulated. Numba stands in where neither can run."""
    for target in ("cupy", "cupy:emulated"):
        if not (obstacle := target_named(target).obstacle()):
            return _make_default(target)
        print(f"Not on {target}: {obstacle}.")
    return _make_default("numba")


def need_jax() -> None:
    if obstacle := target_named("jax").obstacle():
        raise ImportError(
            f"This lesson needs JAX. {obstacle}. In a notebook, write `%pip` for `pip`, "
            "and then restart the kernel."
        )


def _make_default(target: str) -> str:
    InteractiveShell.instance().run_line_magic("config", f"StencilMagics.target = {target!r}")
    print(f"%%stencil cells without -t will run on {target}.")
    return target
