"""Run a notebook in a kernel of this Python, and print its text as it comes."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from stencil_nb.commands import BadInput, CommandError
from stencil_nb.commands.files import write_whole
from stencil_nb.commands.installation import child_environment
from stencil_nb.commands.shell import say

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _Client(NotebookClient):
    is_quiet = False
    cell_number = 0
    """Of the cell that ran last, counting every cell from 1."""

    def create_kernel_manager(self) -> Any:
        manager = super().create_kernel_manager()
        # With no folder to search, the kernel is this Python, whichever one the notebook names.
        manager.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
        return manager

    async def async_execute_cell(self, cell: Any, cell_index: int, *args: Any, **keywords: Any) -> Any:
        self.cell_number = cell_index + 1
        return await super().async_execute_cell(cell, cell_index, *args, **keywords)

    def output(self, *args: Any, **keywords: Any) -> Any:
        made: Any = super().output(*args, **keywords)
        if made and made.output_type == "stream":
            _show(made.text, getattr(sys, made.name))
        elif made and made.output_type == "error":
            _show("\n".join([*made.traceback, ""]), sys.stderr)
        elif made and not self.is_quiet and (text := made.data.get("text/plain")):
            _show(f"{text}\n", sys.stdout)
        return made


def _show(text: str, stream: Any) -> None:
    say(text if stream.isatty() else _COLOUR.sub("", text), stream, end="")


def run_notebook(
    path: Path, contents: bytes, settings: dict[str, Any], quiet: bool, output: Path | None
) -> int:
    """`settings` become the defaults of its `%%stencil` cells. Only `output` is written."""
    notebook = _parsed(path, contents)
    if output:
        _check_writable(output)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    if settings and not any("%%stencil" in cell.source for cell in cells):
        print(f"{path} has no %%stencil cell, and only those take these options.", file=sys.stderr)
    for cell in cells:
        cell.update(outputs=[], execution_count=None)
    client = _Client(
        notebook,
        kernel_name=NATIVE_KERNEL_NAME,
        extra_arguments=[f"--StencilMagics.{name}={value}" for name, value in settings.items()],
        resources={"metadata": {"path": str(path.absolute().parent)}},
        record_timing=False,
    )
    client.is_quiet = quiet
    try:
        client.execute(env=child_environment())
    except CellExecutionError as error:
        raise CommandError(f"cell {client.cell_number} of {path} raised {error.ename}") from None
    except DeadKernelError:
        raise CommandError(f"the kernel stopped in cell {client.cell_number} of {path}") from None
    finally:
        if output and client.cell_number:
            _save(notebook, output)
    return 0


def _parsed(path: Path, contents: bytes) -> Any:
    try:
        notebook = nbformat.convert(nbformat.reader.reads(contents.decode("utf-8-sig")), 4)
        nbformat.validate(notebook, relax_add_props=True)
    except Exception as error:  # nbformat lets all kinds through for JSON of another shape.
        cause = str(error).partition("\n")[0]
        raise BadInput(f"{path} is not a valid notebook: {cause}") from None
    language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
    if not language.lower().startswith("python"):
        raise BadInput(f"{path} is a notebook in {language}, not Python")
    return notebook


def _check_writable(output: Path) -> None:
    """Before the run, which may be long."""
    folder = output.resolve().parent
    if output.suffix.lower() != ".ipynb" or output.is_dir():
        raise BadInput(f"--output needs the name of a file that ends in .ipynb, not {output}")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise BadInput(f"cannot write {output}: {folder} is missing or read-only")
    if output.exists() and not os.access(output, os.W_OK):
        raise BadInput(f"cannot write {output}: it is read-only")


def _save(notebook: Any, output: Path) -> None:
    try:
        write_whole(output, f"{nbformat.writes(notebook)}\n".encode())
    except OSError as error:
        raise CommandError(f"cannot write {output}: {error.strerror}") from None
