"""A script that runs a command, and ends all that it started when its owner ends, however that happens.

    python watchdog.py OWNER_PID FOLDER COMMAND...

It does the same on SIGTERM, and when the command ends. A dead owner's folder is removed.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.05


def _watch(owner: int, folder: str, command: list[str]) -> None:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    if sys.platform == "linux":
        # If mpiexec is killed, its ranks become children of this process, which can then still find them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    try:
        child = subprocess.Popen(command)
        while not signals and os.getppid() == owner and child.poll() is None:
            time.sleep(_POLL_SECONDS)
        if status := child.returncode:
            ending = f"exited with status {status}" if status > 0 else f"got signal {-status}"
            print(f"{command[0]} {ending}", flush=True)
    except OSError as error:
        print(f"{command[0]} cannot be run: {type(error).__name__}: {error}", flush=True)
    finally:
        _kill_descendants()
        if os.getppid() != owner:
            shutil.rmtree(folder, ignore_errors=True)


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
