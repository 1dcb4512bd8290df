"""Try each target in a process of its own, so that a crash or a hang is only a finding.

Each target runs twice: with an empty cache, which could not hide a broken compiler, and then with the user's.
A failure is tried again without each environment variable that could be its cause.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.requirements import Requirement

from stencil_nb.commands import shell
from stencil_nb.commands.doctor.finding import Finding, Verdict
from stencil_nb.commands.doctor.packages import cuda_extra
from stencil_nb.commands.installation import child_environment
from stencil_nb.commands.requirements import declared, reinstall_command
from stencil_nb.runtime.session.targets import DESCRIPTIONS, target_named
from stencil_nb.system.cache import CACHE_VARIABLE, cache_folder

_ALIASES = ("auto", "numpy", "jax")
"""These run nothing that another target does not."""
_JAX_PLUGINS = {"jax:gpu": "jax[cuda13]", "jax:tpu": "jax[tpu]"}
_SETTINGS = {
    "numba": ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"),
    "jax": ("JAX_PLATFORMS", "JAX_DISABLE_JIT", "XLA_FLAGS"),
    "cupy": ("CXX", "CUDA_PATH"),
}
"""Environment variables that can break a family of targets."""
_SETTINGS["mpi"] = _SETTINGS["numba"]


def every_target() -> list[str]:
    """Available or not, since even asking that loads drivers."""
    return [name for name in DESCRIPTIONS if name not in _ALIASES]


def check(target: str, is_required: bool, timeout: float) -> Finding:
    target = "mpi:2" + target.removeprefix("mpi") if target in ("mpi", "mpi+cupy") else target
    environment = child_environment()
    kind, text = _attempt_afresh(target, environment, timeout)
    if kind == "right":
        return _check_with_cache(target, environment, timeout)
    if kind == "absent":  # The reason says what to install.
        return Finding(Verdict.FAULT if is_required else Verdict.ABSENT, target, text)
    if kind == "late":
        text += ". On a slow machine, raise --timeout."
    elif found := _cause(target, environment, timeout):
        return Finding(Verdict.FAULT, target, f"{text}\n{found[0]}", found[1])
    return Finding(Verdict.FAULT, target, text, _reinstall(target))


def _check_with_cache(target: str, environment: dict[str, str], timeout: float) -> Finding:
    """For a target that works with an empty cache, so that only the user's cache can be at fault."""
    kind, text = _attempt(target, environment, timeout)
    if kind == "right":
        return Finding(Verdict.FINE, target, text)
    set_aside = shell.renaming(cache_folder(), f"{cache_folder()}.damaged")
    return Finding(Verdict.FAULT, target, f"{text}\nIt works with an empty cache.", set_aside)


def _cause(target: str, environment: dict[str, str], timeout: float) -> tuple[str, str] | None:
    """A setting without which the target works, and the command that removes it."""
    for variable in _SETTINGS.get(target_named(target).family, ()):
        without = {name: value for name, value in environment.items() if name != variable}
        if variable in environment and _attempt_afresh(target, without, timeout)[0] == "right":
            return f"It works without {variable}={environment[variable]}.", shell.setting(variable)
    return None


def _reinstall(target: str) -> str:
    broken = target_named(target)
    if broken.is_emulated:
        return shell.setting("CXX", "clang++") + "  # or another working C++ compiler"
    extra = {"jax": "jax", "mpi": "mpi", "cupy": cuda_extra() or "cuda13"}.get(broken.family, "")
    wanted = declared(extra) + ([Requirement(_JAX_PLUGINS[target])] if target in _JAX_PLUGINS else [])
    return reinstall_command(wanted)


def _attempt_afresh(target: str, environment: dict[str, str], timeout: float) -> tuple[str, str]:
    """A cached kernel would run even where nothing new can be compiled."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        return _attempt(target, environment | {CACHE_VARIABLE: empty}, timeout)


def _attempt(target: str, environment: dict[str, str], timeout: float) -> tuple[str, str]:
    """One of the probe's answers, or `late`, with its text."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        answer, log = Path(folder, "answer.json"), Path(folder, "log")
        # -P keeps a file such as `numba.py` in the user's folder from being imported.
        command = [sys.executable, "-P", "-m", "stencil_nb.commands.doctor.probe", target, str(answer)]
        status = _wait_for(command, environment, log, timeout)
        if status is None:
            return "late", f"no answer in {timeout:g} s"
        if status == 0 and answer.exists():
            return next(iter(json.loads(answer.read_bytes()).items()))
        said = [line.strip()[:200] for line in log.read_text("utf-8", "replace").splitlines() if line.strip()]
        return "failed", "\n".join([_ending(status), *said[-3:]])


def _wait_for(command: list[str], environment: dict[str, str], log: Path, timeout: float) -> int | None:
    """The exit status, or None if it was late. A pipe would stay open for as long as any descendant ran."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            _stop_with_children(process.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):  # A driver can hold a process even then.
                process.wait(5)


def _stop_with_children(pid: int) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
    else:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


def _ending(status: int) -> str:
    if status < 0:
        return f"the trial crashed: {signal.strsignal(-status)}"
    # Windows gives a crash's code as a large status.
    return f"the trial crashed with code {status:#x}" if status > 255 else "the trial failed:"
