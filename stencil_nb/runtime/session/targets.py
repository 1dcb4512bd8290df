"""The targets that code can run on, and the options of a run."""

import difflib
import importlib
import importlib.util
import re
from dataclasses import dataclass, field
from typing import Any, cast

from stencil_nb.compile.backends import Backend
from stencil_nb.compile.capture.state.aliasing import Sharded
from stencil_nb.compile.schedule_settings import ScheduleSettings, parse_settings

MAX_THREADS = 1024

DESCRIPTIONS = {
    "auto": "NumPy at first, and Numba once compiling will repay its time",
    "numpy": "plain NumPy, nothing compiled",
    "numba": "fused kernels on CPU threads",
    "jax": "XLA on JAX's default platform",
    "jax:cpu": "XLA on the CPU",
    "jax:gpu": "XLA on a GPU",
    "jax:tpu": "XLA on a TPU",
    "cupy": "CUDA or HIP kernels on CuPy's current GPU, or with cupy:N on GPU number N",
    "cupy:emulated": "the same kernels on one CPU thread, to test them: not for speed",
    "mpi": "Numba kernels on MPI ranks: one for each core, or with mpi:N that many",
}
_PACKAGES = {"numba": "numba", "jax": "xla", "cupy": "cuda", "mpi": "mpi"}


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    available: bool = True
    reason: str = ""
    """Why the target is not available, and what to do about it."""


def targets() -> list[Target]:
    """List each target, whether it is available, and why not."""
    reasons = {name: obstacle(name) for name in DESCRIPTIONS}
    return [Target(name, DESCRIPTIONS[name], not reason, reason) for name, reason in reasons.items()]


def obstacle(name: str) -> str:
    family, _, place = name.partition(":")
    match family:
        case "numpy":
            return ""
        case "auto" | "numba":
            return (
                "" if importlib.util.find_spec("numba") else "Numba is not installed: run `pip install numba`"
            )
    return _module(family, ".availability").obstacle(place)


def known(name: str) -> str:
    """The target that `name` stands for, available or not. Raise ValueError if there is none."""
    if name not in DESCRIPTIONS and not re.fullmatch(r"(cupy|mpi):[0-9]{1,6}", str(name)):
        nearest = difflib.get_close_matches(str(name).lower(), DESCRIPTIONS, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The targets are {', '.join(DESCRIPTIONS)}."
        raise ValueError(f"unknown target {name!r}. {hint}")
    return "numba" if name == "auto" else name


def resolve(name: str) -> str:
    """The target that `name` stands for. Raise ValueError if it is unknown or missing."""
    target = known(name)
    if reason := obstacle(target):
        usable = ", ".join(each.name for each in targets() if each.available)
        raise ValueError(f"target {name!r} is not available: {reason}. Available: {usable}.")
    return target


def _module(family: str, part: str) -> Any:
    return importlib.import_module(f"stencil_nb.compile.backends.{_PACKAGES[family]}{part}")


def load_backend(target: str) -> Backend:
    return cast(Backend, _module(target.partition(":")[0], ""))


def default_device(target: str) -> Any:
    """JAX's own setting, on which the code for its targets depends."""
    return _module("jax", ".availability").default_device() if target.startswith("jax") else None


@dataclass(frozen=True)
class Options:
    """How to run. Making one raises ValueError for a bad target, thread count or schedule."""

    target: str = "auto"
    threads: int | None = None
    fast_math: bool = False
    strict: bool = False
    check: bool = False
    schedule: str = ""
    settings: ScheduleSettings = field(init=False)
    automatic: bool = field(init=False)
    """Whether to compile only where it pays."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "automatic", self.target == "auto" and not (self.strict or self.check))
        object.__setattr__(self, "settings", parse_settings(self.schedule))
        object.__setattr__(self, "target", resolve(self.target))
        if self.threads is not None:
            if isinstance(self.threads, bool | float) or self.threads not in range(1, MAX_THREADS + 1):
                raise ValueError(
                    f"threads must be a whole number from 1 to {MAX_THREADS}, not {self.threads!r}"
                )
            object.__setattr__(self, "threads", int(self.threads))

    @property
    def _is_xla(self) -> bool:
        return self.target.startswith("jax")

    @property
    def is_exact(self) -> bool:
        """Whether plain arithmetic is rounded as NumPy's is. XLA is held to that only on the CPU."""
        if self.fast_math or not self._is_xla:
            return not self.fast_math
        return (
            _module("jax", ".availability").chosen_devices(self.target.partition(":")[2])[0].platform == "cpu"
        )

    @property
    def has_device(self) -> bool:
        """Whether compiled code works on copies of the user's arrays."""
        return self._is_xla or self.target.startswith("cupy") or self.has_remote_ranks

    @property
    def has_remote_ranks(self) -> bool:
        """In a script whose arrays are distributed, the ranks are the callers themselves."""
        return self.target.startswith("mpi") and not Sharded.is_in_use

    @property
    def keeps_products(self) -> bool:
        """Whether a large matrix product stays in compiled code. XLA has kernels of its own for it."""
        return self._is_xla

    @property
    def takes_cupy(self) -> bool:
        return self.target.startswith("cupy") and not self.target.endswith(":emulated")
