"""Read cell files: set-up code, a `# %% stencil` line, then the cell."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

WORKLOADS = {path.stem: path for path in sorted(Path(__file__).with_name("workloads").glob("*.py"))}
_MARKER = re.compile(r"^# %% stencil.*\n", re.MULTILINE)

Namespace = dict[str, Any]


def load(path: Path, size: tuple[int, ...] | None = None) -> tuple[str, Callable[[], Namespace]]:
    """A cell file's cell, and a function that makes its starting namespace."""
    setup, cell = _MARKER.split(path.read_text(encoding="utf-8"))

    def namespace() -> Namespace:
        variables: Namespace = {"__name__": "__main__"} | ({"size": size} if size else {})
        exec(compile(setup, str(path), "exec"), variables)
        return variables

    return cell, namespace


def workload(name: str, size: tuple[int, ...] | None = None) -> tuple[str, Callable[[], Namespace]]:
    return load(WORKLOADS[name], size)
