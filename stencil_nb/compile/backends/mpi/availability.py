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
MOST_LOCAL_RANKS = 64
_INSTALL = "run `pip install mpi4py mpich ipyparallel psutil threadpoolctl`"


def grid_named(place: str) -> tuple[int, ...]:
    """`2x3` is two by three ranks, `6` is six in any grid, and no place leaves even their number open."""
    return tuple(map(int, place.split("x"))) if place else ()


def obstacle(place: str) -> str:
    """Why there cannot be that many ranks, or nothing. No place leaves the number open."""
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
