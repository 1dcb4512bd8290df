"""The targets that code can run on, and the options of a run."""

import difflib
import importlib
import importlib.util
from dataclasses import dataclass, field
from typing import cast

from stencil_nb.compile.backends import Backend

MAX_THREADS = 1024


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    available: bool = True
    reason: str = ""
    """Why the target is not available, and what to do about it."""


def targets() -> list[Target]:
    """List each target, whether it is available, and why not."""
    missing = "" if importlib.util.find_spec("numba") else "Numba is not installed: run `pip install numba`"
    unbuilt = "this version of stencil_nb has no {} back end"
    return [
        Target("auto", "NumPy at first, and Numba once compiling will repay its time", not missing, missing),
        Target("numpy", "plain NumPy, nothing compiled"),
        Target("numba", "fused kernels on CPU threads", not missing, missing),
        Target("jax", "XLA on CPU, GPU or TPU", False, unbuilt.format("JAX")),
        Target("cupy", "CUDA or HIP kernels", False, unbuilt.format("CuPy")),
        Target("mpi", "Numba kernels on MPI ranks", False, unbuilt.format("MPI")),
    ]


def resolve(name: str) -> str:
    """Return the target that `name` stands for. Raise ValueError if it is unknown or missing."""
    if name == "numpy":
        return name
    known = {target.name: target for target in targets()}
    family = known.get(str(name).partition(":")[0])
    if family and not family.available:
        usable = ", ".join(target.name for target in known.values() if target.available)
        raise ValueError(f"target {name!r} is not available: {family.reason}. Available: {usable}.")
    if name not in known:
        nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The targets are {', '.join(known)}."
        raise ValueError(f"unknown target {name!r}. {hint}")
    return "numba" if name == "auto" else name


def load_backend(target: str) -> Backend:
    return cast(Backend, importlib.import_module(f"stencil_nb.compile.backends.{target}"))


@dataclass(frozen=True)
class Options:
    """How to run. Making one raises ValueError for a bad target or thread count."""

    target: str = "auto"
    threads: int | None = None
    fast_math: bool = False
    strict: bool = False
    check: bool = False
    automatic: bool = field(init=False)
    """Whether to compile only where it pays."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "automatic", self.target == "auto" and not (self.strict or self.check))
        object.__setattr__(self, "target", resolve(self.target))
        if self.threads is not None:
            if isinstance(self.threads, bool | float) or self.threads not in range(1, MAX_THREADS + 1):
                raise ValueError(
                    f"threads must be a whole number from 1 to {MAX_THREADS}, not {self.threads!r}"
                )
            object.__setattr__(self, "threads", int(self.threads))
