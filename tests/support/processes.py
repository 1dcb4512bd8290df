"""Run test code in a new process or in a forked child, and wait for a server's process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import traceback
import warnings
from pathlib import Path

import pytest
from support.oracle import ROOT, usable

from stencil_nb.compile.backends.mpi.availability import mpiexec

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


def start(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """The words that it printed. It must succeed, and in silence."""
    try:
        printed, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return printed.split()


def wait_for_jupyter(process, log, environment):
    """The server's details, once it takes connections. It prints its address before it listens there."""
    deadline = time.monotonic() + 300
    while True:
        for path in Path(environment["JUPYTER_RUNTIME_DIR"]).glob("jpserver-*.json"):
            with contextlib.suppress(json.JSONDecodeError, ConnectionRefusedError):
                details = json.loads(path.read_text())
                socket.create_connection(("127.0.0.1", details["port"])).close()
                return details
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


def in_a_child(function):
    """Fork and call it. The test fails if the child raises or hangs."""
    with warnings.catch_warnings(action="ignore"):  # About forking a process that has threads.
        child = os.fork()
    if not child:
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(1)
    deadline = time.monotonic() + 90
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.01)
    assert os.waitstatus_to_exitcode(ended[1]) == 0


def under_mpiexec(ranks, *arguments):
    usable("mpi:2")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "UCX_TLS": "self,sm"}
    command = [mpiexec(), "-n", str(ranks), sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=400, stdin=subprocess.DEVNULL
    )
