"""Read cell files: set-up code, a `# %% stencil` line, then the cell."""

import re
from pathlib import Path

HERE = Path(__file__).parent
MARKER = re.compile(r"^# %% stencil.*\n", re.MULTILINE)


def load(path, size=None):
    """A cell file's cell, and a function that makes its starting namespace."""
    setup, cell = MARKER.split(path.read_text(encoding="utf-8"))

    def namespace():
        variables = {"__name__": "__main__"} | ({"size": size} if size else {})
        exec(compile(setup, str(path), "exec"), variables)
        return variables

    return cell, namespace


def workload(name, size=None):
    return load(HERE / "workloads" / f"{name}.py", size)
