"""The GPU of this rank, and whether MPI takes its addresses."""

import ctypes
import functools
import os
import re

from mpi4py import MPI

from stencil_nb.compile.backends.cuda import availability
from stencil_nb.compile.backends.cuda.devices.protocol import Hardware
from stencil_nb.compile.backends.mpi.availability import gpu_awareness_setting
from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.backends.mpi.rank.channels import library
from stencil_nb.compile.errors import TargetError

_VISIBLE = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
_MPICH_CUDA, _MPICH_HIP = 0, 2


@functools.cache
def card_of_this_rank(place: str) -> Hardware:
    """The ranks of a node that see the same GPUs take them in turn. All ranks have to call."""
    communicator, reason = world.communicator(), availability.obstacle(place)
    for rank, each in enumerate(
        communicator.allgather(reason and f"on {MPI.Get_processor_name()}, {reason}")
    ):
        if each:
            raise TargetError(f"rank {rank} has no GPU: {each}")
    if place == availability.EMULATED:
        return availability.hardware(place)
    node, visible = communicator.Split_type(MPI.COMM_TYPE_SHARED), list(map(os.environ.get, _VISIBLE))
    turn = node.allgather(visible)[: node.rank].count(visible)
    node.Free()
    return availability.take_gpu(turn % availability.gpu_count())


def _allows(variable: str, *transports: str) -> bool:
    """Whether a list leaves one of these in. One that starts with ^ names what it leaves out."""
    listed = os.environ.get(variable) or "all"
    return {"all", *transports}.isdisjoint(listed.removeprefix("^").split(",")) == listed.startswith("^")


def is_mpi_gpu_aware(hardware: Hardware) -> bool:
    """In doubt it is not, since a library that is given an address which it cannot read crashes."""
    if (setting := gpu_awareness_setting()) is not None:
        return setting
    version, kind = MPI.Get_library_version(), "rocm" if hardware.is_hip else "cuda"
    if "CRAY" in version.upper():
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    if not _allows("UCX_TLS", kind, f"{kind}_copy"):
        return False
    if open_mpi := re.match(r"Open MPI v(\d+)", version):
        has_a_path = _allows("OMPI_MCA_pml", "ucx", "cm") or _allows("OMPI_MCA_btl", "smcuda")
        if not has_a_path or int(open_mpi[1]) < 5:  # Until then its query tells only how it was built.
            return False
    # MPICH has Open MPI's query too, but before version 4 that aborts in a build without GPUs.
    if query := getattr(library(), "MPIX_GPU_query_support", None):
        answer = ctypes.c_int()
        return not query(_MPICH_HIP if hardware.is_hip else _MPICH_CUDA, ctypes.byref(answer)) and bool(
            answer
        )
    return bool(getattr(library(), f"MPIX_Query_{kind}_support", int)())
