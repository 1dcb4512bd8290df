"""One `.npy` file, written and read by all ranks at once."""

import io
import operator
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from stencil_nb.compile.backends.mpi.rank import world
from stencil_nb.compile.backends.mpi.spmd import agreement
from stencil_nb.distributed.arrays import Array
from stencil_nb.distributed.failures import together
from stencil_nb.distributed.making import as_whole, rank, zeros

_LONGEST_WRITE = 1 << 30


def save(path: str | os.PathLike[str], array: Any) -> None:
    """As `np.save`. The file is written under another name, and takes this one only when it is complete."""
    array, name, communicator = as_whole(array), os.fspath(path), world.communicator()
    target = Path(os.path.realpath(name if name.endswith(".npy") else f"{name}.npy"))
    number = array.__sharding__().creation_number if isinstance(array, Array) else None
    agreement.agree_on("save", target.name, np.shape(array), number)
    draft = communicator.bcast(target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.part"))
    try:
        header = io.BytesIO()
        with together("save"):
            if isinstance(array, Array):
                descr = np.lib.format.dtype_to_descr(array.dtype)
                facts = {"descr": descr, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(header, facts)
            else:
                np.save(header, array, allow_pickle=False)
            if rank() == 0:
                draft.write_bytes(header.getvalue())
        with together("save"):
            if isinstance(array, Array):
                _write_part(draft, header.tell(), array)
        with together("save"):
            if rank() == 0:
                _publish(draft, target)
    except OSError as error:
        if error.filename is None:
            raise
        raise OSError(error.errno, error.strerror, name) from None  # The draft's name would puzzle.
    finally:
        if rank() == 0:
            draft.unlink(missing_ok=True)


def _write_part(path: Path, start: int, array: Array) -> None:
    """Through MPI, which knows how to keep ranks' writes apart on a shared file system."""
    local, corner = array._local, [side.start for side in array._owned]
    axis = array._distribution.axes[-1]  # From this axis on, the block has no gaps in the file.
    try:
        file = MPI.File.Open(MPI.COMM_SELF, f"{path}", MPI.MODE_WRONLY)
        try:
            for outer in np.ndindex(local.shape[:axis]) if local.size else ():
                data = np.ascontiguousarray(local[outer]).reshape(-1).view(np.uint8)
                index = (*map(operator.add, corner, outer), *corner[axis:])
                offset = start + array.itemsize * int(np.ravel_multi_index(index, array.shape))
                for first in range(0, len(data), _LONGEST_WRITE):
                    part, status = data[first : first + _LONGEST_WRITE], MPI.Status()
                    file.Write_at(offset + first, part, status)
                    if status.Get_count(MPI.BYTE) != len(part):
                        raise OSError(f"rank {rank()} could write only part of its block: is the disk full?")
            file.Sync()
        finally:
            file.Close()
    except MPI.Exception as error:
        raise OSError(f"rank {rank()} could not write its block: {error}") from None


def _publish(draft: Path, target: Path) -> None:
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, draft)
    draft.replace(target)


def load(path: str | os.PathLike[str]) -> Array:
    """A `.npy` file, whatever wrote it. Each rank reads only its own block."""
    with together("load"):
        try:
            stored = np.lib.format.open_memmap(path, "r")
        except (ValueError, EOFError) as error:
            raise ValueError(f"{os.fspath(path)} is not a whole .npy file of numbers: {error}") from None
    array = zeros(stored.shape, stored.dtype.newbyteorder("="))
    with together("load"):
        array._local[...] = stored[array._owned]
    return array
