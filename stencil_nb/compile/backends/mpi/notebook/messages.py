"""What travels between the kernel and a rank. Both ends import this, and only once there are ranks."""

import functools
import hashlib
import io
import os
import pickle
import platform
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ipyparallel.serialize.canning import CannedObject

PACKAGE = Path(__file__).absolute().parents[4]
ALARM = "stencil_nb_alarm"
"""The topic of a message that names a lost rank."""
# ZeroMQ copies small frames anyway, and may leave them unaligned.
_SMALLEST_FRAME = 1 << 16


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy would copy a strided array several times, and deliver a read-only one as such."""
        if type(value) is np.ndarray and not (value.flags.forc and value.flags.writeable):
            return value.copy().__reduce_ex__(5)
        return NotImplemented


class Payload(CannedObject):
    """A value whose large arrays, however deeply nested, ipyparallel sends as frames without a copy."""

    def __init__(self, value: object) -> None:
        self.buffers: list[Any] = []
        stream = io.BytesIO()
        _Pickler(stream, protocol=5, buffer_callback=self._stays_in_stream).dump(value)
        self.buffers.append(stream.getbuffer())

    def _stays_in_stream(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _SMALLEST_FRAME:
            return True
        self.buffers.append(buffer.raw())
        return False

    def get_object(self, namespace: object = None) -> "Payload":
        """ipyparallel calls this on arrival, where an exception would be lost."""
        return self

    def open(self) -> Any:
        """This empties the payload, so whatever still refers to it keeps no array alive."""
        (*frames, stream), self.buffers = self.buffers, []
        return pickle.loads(stream, buffers=frames)


@dataclass(frozen=True)
class Raised:
    summary: str
    traceback: str


class Request(Payload):
    """A function and its arguments. The engine calls it, and sends back the result or a `Raised`."""

    def __call__(self) -> Payload:
        from ipyparallel.engine.kernel import IPythonParallelKernel

        # The engine would hold on to this message, and so to the arguments, until the next one.
        IPythonParallelKernel.instance().get_parent("shell")["buffers"].clear()
        try:
            function, arguments = self.open()
            return Payload(function(*arguments))
        except BaseException as error:
            summary = f"{type(error).__name__}: {error}".removesuffix(": ")
            return Payload(Raised(summary, traceback.format_exc()))


@dataclass(frozen=True)
class Identity:
    rank: int
    world_size: int
    pid: int
    host: str
    version: str
    package: str


def identify() -> Identity:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    package = os.path.realpath(PACKAGE)
    return Identity(world.rank, world.size, os.getpid(), platform.node(), version(), package)


def start_heartbeat(seconds: float) -> None:
    """A rank that misses its neighbour tells every client, since its own call may be over by then."""
    from ipyparallel.engine.kernel import IPythonParallelKernel

    from stencil_nb.compile.backends.mpi.rank import heartbeat

    kernel = IPythonParallelKernel.instance()

    def alarm(cause: str) -> None:
        kernel.session.send(kernel.iopub_socket, ALARM, {"cause": cause}, ident=ALARM.encode())

    heartbeat.start(seconds, alarm)


@functools.cache
def version() -> str:
    """A digest of the source, since two checkouts may differ and have the same number, or none."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        if path.parent.name != ".ipynb_checkpoints":
            digest.update(path.read_text("utf-8").encode())
    return digest.hexdigest()[:12]
