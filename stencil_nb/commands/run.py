"""Run a script, or a notebook with its magics, on a target."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stencil_nb.commands import BadInput
from stencil_nb.commands.requirements import require
from stencil_nb.commands.script import run_script
from stencil_nb.runtime.session.targets import Options


def run(
    file: str, settings: dict[str, Any], quiet: bool, output: Path | None, arguments: Sequence[str]
) -> int:
    """`settings` are the arguments of `Options` that the user gave."""
    try:
        options = Options(**settings)
    except ValueError as reason:
        raise BadInput(str(reason)) from None
    path = Path(file)
    try:
        contents = path.read_bytes()
    except OSError as error:
        cause = "it is a folder" if path.is_dir() else error.strerror
        raise BadInput(f"cannot read {file}: {cause}") from None
    if path.suffix.lower() != ".ipynb":
        if output:
            raise BadInput(f"--output saves a notebook, and {file} is a script")
        return run_script(file, contents, arguments, options, quiet)
    if arguments:
        raise BadInput(f"only a script takes arguments after --, and {file} is a notebook")
    require("running a notebook", "lab", "nbclient", "ipykernel")
    from stencil_nb.commands.notebook import run_notebook

    return run_notebook(path, contents, settings, quiet, output)
