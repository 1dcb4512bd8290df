"""Whether there can be ranks. Importing mpi4py's `MPI` starts MPI and ipyparallel is slow, so neither is."""

import contextlib
import importlib.util
import math
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.errors import TargetError

CLUSTER_VARIABLE = "STENCIL_NB_CLUSTER"
TIMEOUT_VARIABLE = "STENCIL_NB_RANK_TIMEOUT"
AWARENESS_VARIABLE = "STENCIL_NB_GPU_AWARE_MPI"
MOST_LOCAL_RANKS = 64
_GPUS = "+cupy"
_INSTALL = "run `pip install mpi4py mpich ipyparallel psutil threadpoolctl`"


def grid_named(place: str) -> tuple[int, ...]:
    """`2x3` is two by three ranks, `6` is six in any grid, and no place leaves even their number open."""
    grid = place.partition(_GPUS)[0]
    return tuple(map(int, grid.split("x"))) if grid else ()


def gpu_named(place: str) -> str | None:
    """The CUDA back end's place, as in `4+cupy:emulated`. None if the ranks compute on the CPU."""
    _, has_gpus, gpu = place.partition(_GPUS)
    return gpu.removeprefix(":") if has_gpus else None


def obstacle(place: str) -> str:
    """Why there cannot be such ranks, or nothing. The ranks of a cluster or a script look for their GPUs."""
    reason, gpu = _obstacle_to_ranks(place.partition(_GPUS)[0]), gpu_named(place)
    if reason or gpu is None or world.is_a_rank() or named_cluster():
        return reason
    from stencil_nb.compile.backends.cuda import availability

    return availability.obstacle(gpu)


def _obstacle_to_ranks(place: str) -> str:
    """No place leaves the number open."""
    if not all(part.isascii() and part.isdigit() and int(part) for part in place.split("x") if place):
        return f"the number of ranks must be 1 or more, as in mpi:2 or mpi:2x2, and not {place}"
    if world.is_a_rank():
        return ""
    count = math.prod(grid_named(place))
    if not importlib.util.find_spec("ipyparallel"):
        return f"ipyparallel is not installed: {_INSTALL}"
    if named_cluster():
        return ""
    if count > MOST_LOCAL_RANKS:
        return (
            f"at most {MOST_LOCAL_RANKS} ranks start on this machine: for more, run "
            f"`ipcluster start --engines=mpi -n {count}` and set {CLUSTER_VARIABLE}=default"
        )
    if sys.platform == "win32":
        return f"local ranks need Linux or macOS: use WSL, or name a running cluster in {CLUSTER_VARIABLE}"
    if not importlib.util.find_spec("mpi4py"):
        return f"mpi4py is not installed: {_INSTALL}"
    return "" if mpiexec() else f"there is no mpiexec: {_INSTALL}, or put your MPI's on the PATH"


def named_cluster() -> str:
    """The running cluster that the user wants instead of local ranks, or nothing."""
    return os.environ.get(CLUSTER_VARIABLE, "")


def rank_timeout() -> float:
    """The seconds of silence after which a rank counts as lost."""
    text = os.environ.get(TIMEOUT_VARIABLE) or "60"
    with contextlib.suppress(ValueError):
        if float(text) >= 1:
            return float(text)
    raise TargetError(f"{TIMEOUT_VARIABLE} must be 1 or more seconds, or inf, and not {text!r}")


def gpu_awareness_setting() -> bool | None:
    """Whether MPI takes a GPU's addresses, if the user has said."""
    if (text := os.environ.get(AWARENESS_VARIABLE, "")) not in ("", "0", "1"):
        raise TargetError(f"{AWARENESS_VARIABLE} must be 0 or 1, and not {text!r}")
    return text == "1" if text else None


def mpiexec() -> Path | None:
    """That of the library which mpi4py loads: the one that the user names, or else the environment's own."""
    library = Path(os.environ.get("MPI4PY_LIBMPI", "").partition(os.pathsep)[0])
    near = [str(parent / "bin") for parent in library.parents[:3]] * library.is_absolute()
    folders = os.pathsep.join([*near, sysconfig.get_path("scripts")])
    found = shutil.which("mpiexec", path=folders) or shutil.which("mpiexec")
    if not found:
        return None
    # MPICH's usual launcher listens on every interface. This one opens no port.
    forker = Path(found).resolve().with_name("mpiexec.gforker")
    return forker if os.access(forker, os.X_OK) else Path(found).absolute()
