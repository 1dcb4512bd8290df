"""The packages that stencil_nb declares, and commands that install them.

stencil_nb is on no package index, so a command names these packages and never an extra.
"""

import importlib.metadata
import importlib.util
import shutil
import sys
import tomllib
from collections.abc import Iterable

from packaging.requirements import Requirement

from stencil_nb.commands import CommandError, shell
from stencil_nb.commands.installation import CHECKOUT


def declared(extra: str = "") -> list[Requirement]:
    """What the base needs on this system, or what an extra adds to it."""
    if CHECKOUT:
        project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        listed = _applying(project["optional-dependencies"][extra] if extra else project["dependencies"])
        return [found for each in listed for found in _spelled_out(each)]
    base = needs_of("stencil_nb")
    return [each for each in needs_of("stencil_nb", extra) if each not in base] if extra else base


def _spelled_out(requirement: Requirement) -> list[Requirement]:
    """One extra can include another. A wheel's metadata has the packages in its place already."""
    if requirement.name != "stencil_nb":
        return [requirement]
    return [each for extra in sorted(requirement.extras) for each in declared(extra)]


def needs_of(package: str, extra: str = "") -> list[Requirement]:
    return _applying(importlib.metadata.requires(package) or (), extra)


def _applying(texts: Iterable[str], extra: str = "") -> list[Requirement]:
    return [r for r in map(Requirement, texts) if not r.marker or r.marker.evaluate({"extra": extra})]


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_met(requirement: Requirement) -> bool:
    version = installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def install_command(requirements: Iterable[Requirement], *options: str) -> str:
    """For this very Python. The base is always named, or pip may fetch a NumPy that Numba refuses."""
    wanted = dict.fromkeys(str(each).partition(";")[0] for each in [*requirements, *declared()])
    words = ["install", *options, *wanted]
    if importlib.util.find_spec("pip"):
        return shell.python("-m", "pip", *words)
    if shutil.which("uv"):
        return shell.command("uv", "pip", *words, "--python", sys.executable)
    return f"{shell.python('-m', 'ensurepip')} && {shell.python('-m', 'pip', *words)}"


def reinstall_command(requirements: list[Requirement]) -> str:
    """Fresh copies of the installed versions, and then whatever is missing.

    Left to itself, `--force-reinstall` takes the newest of everything, which breaks a hosted notebook.
    """
    present = [each for each in [*requirements, *declared()] if is_met(each)]
    present += [need for each in present for need in needs_of(each.name) if is_met(need)]
    same = [Requirement(f"{each.name}=={installed_version(each.name)}") for each in present]
    return f"{install_command(same, '--force-reinstall', '--no-deps')} && {install_command(requirements)}"


def require(purpose: str, extra: str, *modules: str) -> None:
    """Raise CommandError unless these modules of an extra are there."""
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise CommandError(
            f"{purpose} needs {' and '.join(missing)}, from the {extra} extra. Run:\n"
            f"    {install_command(declared(extra))}"
        )
