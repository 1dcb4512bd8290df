"""Copy the lessons to a folder, never over your changes, and open the first in JupyterLab."""

import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from stencil_nb.commands import BadInput, CommandError
from stencil_nb.commands.installation import LESSONS, child_environment
from stencil_nb.commands.lessons import Outcome, hand_out, lesson_files
from stencil_nb.commands.requirements import require
from stencil_nb.commands.shell import say


def lab(folder: Path, copy_only: bool, jupyter_arguments: Sequence[str]) -> int:
    notebooks = [path.name for path in lesson_files(LESSONS)]
    if not notebooks:
        raise CommandError(f"the lessons are missing from {LESSONS}: install stencil_nb again")
    folder = Path(os.path.expanduser(folder)).absolute()
    if os.path.isfile(folder):
        raise BadInput(f"{folder} is a file: name a folder for the lessons")
    try:
        outcomes = hand_out(LESSONS, folder)
    except OSError as error:
        raise CommandError(f"cannot copy the lessons to {folder}: {error}. Name another folder.") from None
    say(_account(folder, outcomes))
    if not copy_only:
        require("opening the lessons", "lab", "jupyterlab", "anywidget", "bokeh", "matplotlib")
        _serve(folder, notebooks[0], jupyter_arguments)
    return 0


def _account(folder: Path, outcomes: dict[str, Outcome]) -> str:
    lines = [f"The lessons are in {folder}"]
    for outcome in Outcome:
        names = [name for name in outcomes if outcomes[name] is outcome]
        if names and outcome in (Outcome.COPIED, Outcome.CURRENT):
            lines.append(f"{outcome.value}: {len(names)} of {len(outcomes)} files")
        elif names:
            lines += [f"{outcome.value}:", *(f"    {name}" for name in names)]
    if {Outcome.KEPT, Outcome.KEPT_OLDER} & set(outcomes.values()):
        lines.append("For a fresh copy of a file, rename yours and run this again.")
    return "\n".join(lines)


def _serve(folder: Path, first: str, arguments: Sequence[str]) -> None:
    """In this process, so that Ctrl-C and the exit status are Jupyter's own on every system."""
    from jupyterlab.labapp import LabApp

    os.environ.update(child_environment())
    ours = {"--notebook-dir": folder, "--LabApp.default_url": f"/lab/tree/{urllib.parse.quote(first)}"}
    given = {argument.partition("=")[0] for argument in arguments}
    options = [f"{name}={value}" for name, value in ours.items() if name not in given]
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in given:
        say("You are root, as in most containers, so JupyterLab gets --allow-root.")
        options.append("--allow-root")
    LabApp.launch_instance([*options, *arguments])
