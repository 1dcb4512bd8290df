"""A script that runs ipyparallel's controller or an engine, without the parts that local ranks never use.

python process_main.py controller|engine OPTIONS...
"""

import contextlib
import re
import sys
from pathlib import Path

_SHARED_MEMORY = r"/dev/shm/(?:mpich_|vader_segment|sm_segment)\S*$"


def _run_controller(options: list[str]) -> None:
    from ipyparallel.controller.app import IPController

    controller = IPController.instance()
    controller.initialize(options)
    # The hub would be sent a copy of every argument and result, and would remember every call.
    controller.hub.monitor.socket.unsubscribe(b"")
    controller.hub.monitor.socket.subscribe(b"heartmonitor")
    controller.start()


def _run_engine(options: list[str]) -> None:
    unlink_shared_memory()
    from ipyparallel.engine.app import IPEngine
    from ipyparallel.engine.kernel import IPythonParallelKernel

    # A call is then one message each way. What a rank prints goes to the launcher's log.
    IPEngine.redirect_output = IPythonParallelKernel._publish_status = lambda *arguments, **options: None
    IPEngine.out_stream_factory = None  # ipyparallel 8 has no `redirect_output`.
    IPEngine.launch_instance(options)


def unlink_shared_memory() -> None:
    """MPI removes its files only in `MPI_Finalize`, which a killed rank never reaches."""
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    unlink_mapped_files()


def unlink_mapped_files() -> None:
    """MPICH names its file after a process number, and does not start if an old file has that name."""
    if sys.platform == "linux":
        for path in re.findall(_SHARED_MEMORY, Path("/proc/self/maps").read_text(errors="replace"), re.M):
            with contextlib.suppress(OSError):
                Path(path).unlink()


if __name__ == "__main__":
    # IPython does without its debugger and completer, which are much of its time to start.
    sys.modules.update(dict.fromkeys(("debugpy", "jedi")))  # type: ignore[arg-type]
    {"controller": _run_controller, "engine": _run_engine}[sys.argv[1]](sys.argv[2:])
