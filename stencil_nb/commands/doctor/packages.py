"""Whether the installed packages are those that stencil_nb, and they themselves, ask for."""

import importlib.util
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

from stencil_nb.commands import shell
from stencil_nb.commands.doctor.finding import Finding, Verdict
from stencil_nb.commands.installation import CHECKOUT, LESSONS
from stencil_nb.commands.requirements import declared, install_command, installed_version, is_met, needs_of

_EXTRAS = ("notebook", "lab", "jax", "mpi")
_CUDA_EXTRAS = ("cuda12", "cuda13")


def check() -> Iterator[Finding]:
    where = CHECKOUT or LESSONS.parent
    yield Finding(Verdict.FINE, "stencil_nb", f"{installed_version('stencil_nb') or 'a checkout'} in {where}")
    yield Finding(Verdict.FINE, "Python", f"{platform.python_version()} at {sys.executable}")
    yield _versions("")
    yield from map(_versions, [*_EXTRAS, *filter(None, [cuda_extra()])])
    if importlib.util.find_spec("jupyterlab") and importlib.util.find_spec("ipykernel"):
        yield _kernel()


def cuda_extra() -> str | None:
    """The one whose CuPy is installed."""
    for extra in _CUDA_EXTRAS:
        if any(each.name.startswith("cupy") and installed_version(each.name) for each in declared(extra)):
            return extra
    return None


def _versions(extra: str) -> Finding:
    subject = f"{extra} extra" if extra else "base"
    shown_above = declared("notebook") if extra == "lab" else []
    wanted = [each for each in declared(extra) if each not in shown_above]
    present = [each for each in wanted if installed_version(each.name)]
    missing = [each.name for each in wanted if each not in present]
    clashes = [_clash("stencil_nb", each) for each in present if not is_met(each)]
    for each in present:
        unmet = (need for need in needs_of(each.name) if not is_met(need))
        # Conda gives some packages other names, so one that seems to be missing is left to the trials.
        clashes += [_clash(each.name, need) for need in unmet if installed_version(need.name)]
    if not (clashes or missing):
        versions = (f"{each.name} {installed_version(each.name)}" for each in wanted)
        return Finding(Verdict.FINE, subject, ", ".join(versions))
    lines = [*clashes, *([f"not installed: {', '.join(missing)}"] if missing else [])]
    verdict = Verdict.ABSENT if extra and not clashes else Verdict.FAULT
    return Finding(verdict, subject, "\n".join(lines), install_command(declared(extra)))


def _clash(asker: str, need: Requirement) -> str:
    return f"{asker} needs {need.name}{need.specifier}, but {installed_version(need.name)} is installed"


def _kernel() -> Finding:
    """A kernel that was registered long ago can send notebooks to another Python."""
    try:
        from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpecManager
    except ImportError as error:
        return Finding(Verdict.FAULT, "Jupyter kernel", str(error), install_command(declared("lab")))
    manager = KernelSpecManager()
    folder = Path(manager.find_kernel_specs()[NATIVE_KERNEL_NAME])
    try:
        program = manager.get_kernel_spec(NATIVE_KERNEL_NAME).argv[0]
    except Exception:
        problem = f"{folder} does not describe a kernel"
    else:
        # Jupyter takes a bare name for its own Python. A link would lead out of a virtual environment.
        if os.path.dirname(program) in ("", os.path.dirname(sys.executable)):
            return Finding(Verdict.FINE, "Jupyter kernel", "notebooks run in this Python")
        problem = f"{folder} runs notebooks in {program}, not in this Python"
    place = "--user" if folder.parent == Path(manager.user_kernel_dir) else "--sys-prefix"
    return Finding(
        Verdict.FAULT, "Jupyter kernel", problem, shell.python("-m", "ipykernel", "install", place)
    )
