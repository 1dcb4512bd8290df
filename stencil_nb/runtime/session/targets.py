"""The targets that code can run on, and the options of a run.

A target's name is a *family* and perhaps a *place* after a colon, as in `jax:gpu` or `mpi:4`. What each
rank runs on is part of the place, as in `mpi:4+cupy`. Only `parts_of` takes a name apart. The rest of the
runtime asks the `Target` what it can do.
"""

import difflib
import functools
import importlib
import importlib.util
import re
import sys
from dataclasses import dataclass, field, replace
from typing import Protocol, cast

from stencil_nb.compile.backends import Backend
from stencil_nb.compile.capture.state.aliasing import Sharded
from stencil_nb.compile.schedule_settings import ScheduleSettings, parse_settings
from stencil_nb.system.machine import MAX_THREADS

DESCRIPTIONS = {
    "auto": "NumPy at first, then Numba or a GPU once that will repay its time",
    "numpy": "plain NumPy, nothing compiled",
    "numba": "fused kernels on CPU threads",
    "jax": "XLA on JAX's default platform",
    "jax:cpu": "XLA on the CPU",
    "jax:gpu": "XLA on a GPU",
    "jax:tpu": "XLA on a TPU",
    "cupy": "CUDA or HIP kernels on CuPy's current GPU, or with cupy:N on GPU number N",
    "cupy:emulated": "the same kernels on one CPU thread, to test them: not for speed",
    "mpi": "Numba kernels on MPI ranks: one for each core, with mpi:N that many, or a grid such as mpi:2x2",
    "mpi+cupy": "CUDA or HIP kernels on MPI ranks: one for each GPU, or as in mpi:4+cupy and mpi:2x2+cupy",
}
_RANKS = r"mpi(:[0-9]{1,6}(x[0-9]{1,6}){0,2})?(\+cupy(:emulated)?)?"


class Availability(Protocol):
    """A back end's `availability` module, which loads none of the back end's libraries unless it must."""

    def obstacle(self, place: str, /) -> str:
        """Why code cannot run at `place` and what to do about it, or "" if code can run there."""


@dataclass(frozen=True)
class Target:
    """Where code runs, and what the runtime may count on there."""

    family: str
    place: str = ""
    package: str = ""
    """The back end, in `compile/backends`. NumPy has none."""
    device_library: str = ""
    """The library that holds the arrays in a device's memory, if there is one."""
    is_xla: bool = False
    """XLA fuses for itself, has its own kernels for large products, and may round unlike NumPy."""
    has_ranks: bool = False
    takes_cupy_arrays: bool = False
    is_emulated: bool = False
    has_gpu_ranks: bool = False

    @property
    def has_float_flags(self) -> bool:
        """Whether the processor notes each overflow. A device's arrays have to be searched instead."""
        return not (self.device_library or self.has_gpu_ranks)

    @property
    def has_remote_ranks(self) -> bool:
        """Whether the ranks are other processes. In a script with distributed arrays, the caller is one."""
        return self.has_ranks and not Sharded.is_in_use

    @property
    def copies_arrays(self) -> bool:
        """Whether compiled code works on copies of the user's arrays, on a device or on remote ranks."""
        return bool(self.device_library) or self.has_remote_ranks

    def obstacle(self) -> str:
        """Why the target is not available and what to do about it, or "" if it is available."""
        if self.package == "numba":  # It needs Numba's llvmlite, which an `availability` would import.
            is_installed = "llvmlite" in sys.modules or importlib.util.find_spec("llvmlite")
            return "" if is_installed else "Numba is not installed: run `pip install numba`"
        module = f"stencil_nb.compile.backends.{self.package}.availability"
        return self.package and cast(Availability, importlib.import_module(module)).obstacle(self.place)

    def default_device(self) -> object:
        """The user's setting of JAX's default device. Code that XLA has built depends on that setting."""
        if not self.is_xla:
            return None
        from stencil_nb.compile.backends.xla import availability

        return availability.default_device()

    def rounds_like_numpy(self) -> bool:
        """Whether plain arithmetic gives NumPy's very bits. XLA is held to that only on the CPU."""
        if not self.is_xla:
            return True
        from stencil_nb.compile.backends.xla import availability

        return bool(availability.chosen_devices(self.place)[0].platform == "cpu")


_FAMILIES = {
    "auto": Target("numba", package="numba"),
    "numpy": Target("numpy"),
    "numba": Target("numba", package="numba"),
    "jax": Target("jax", package="xla", device_library="JAX", is_xla=True),
    "cupy": Target("cupy", package="cuda", device_library="CuPy", takes_cupy_arrays=True),
    "mpi": Target("mpi", package="mpi", has_ranks=True),
}


def parts_of(name: str) -> tuple[str, str]:
    """The family and the place of a target, or of a listing."""
    family = re.split("[:+]", name)[0]
    return family, name.removeprefix(family).removeprefix(":")


@functools.cache
def target_named(name: str) -> Target:
    """The target for a name that `known` accepts."""
    family, place = parts_of(name)
    target = replace(_FAMILIES[family], place=place, has_gpu_ranks="+cupy" in place)
    return replace(target, is_emulated=True, takes_cupy_arrays=False) if "emulated" in place else target


def load_backend(target: Target) -> Backend:
    return cast(Backend, importlib.import_module(f"stencil_nb.compile.backends.{target.package}"))


@dataclass(frozen=True)
class TargetStatus:
    name: str
    description: str
    available: bool
    reason: str
    """Why the target is not available, and what to do about it."""


def targets() -> list[TargetStatus]:
    """List each target, whether it is available, and why not."""
    reasons = {name: target_named(name).obstacle() for name in DESCRIPTIONS}
    return [TargetStatus(name, DESCRIPTIONS[name], not reason, reason) for name, reason in reasons.items()]


def known(name: str) -> str:
    """The name of the target that `name` stands for, available or not. Raise ValueError if there is none."""
    if name not in DESCRIPTIONS and not re.fullmatch("cupy:[0-9]{1,6}|" + _RANKS, str(name)):
        nearest = difflib.get_close_matches(str(name).lower(), DESCRIPTIONS, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The targets are {', '.join(DESCRIPTIONS)}."
        raise ValueError(f"unknown target {name!r}. {hint}")
    return "numba" if name == "auto" else name


def resolve(name: str) -> str:
    """The name of the target that `name` stands for. Raise ValueError if it is unknown or missing."""
    target = known(name)
    if reason := target_named(target).obstacle():
        usable = ", ".join(each.name for each in targets() if each.available)
        raise ValueError(f"target {name!r} is not available: {reason}. Available: {usable}.")
    return target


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
            object.__setattr__(self, "settings", replace(self.settings, has_fixed_threads=True))

    @property
    def is_exact(self) -> bool:
        """Whether plain arithmetic is rounded as NumPy's is."""
        return not self.fast_math and target_named(self.target).rounds_like_numpy()
