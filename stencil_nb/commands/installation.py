"""Where this copy of stencil_nb lies, and how a child process finds it."""

import os
import sysconfig
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]

CHECKOUT = None if (_PACKAGE / "lessons").is_dir() else _PACKAGE.parent
"""The repository, for an editable install or none. Only a wheel has the lessons inside the package."""
LESSONS = CHECKOUT / "notebooks" if CHECKOUT else _PACKAGE / "lessons"


def child_environment() -> dict[str, str]:
    """With this Python's commands, such as `pip` and `mpiexec`, even if nobody has activated it."""
    first = {"PATH": sysconfig.get_path("scripts")} | ({"PYTHONPATH": str(CHECKOUT)} if CHECKOUT else {})
    return os.environ | {
        name: os.pathsep.join(filter(None, [folder, os.environ.get(name)])) for name, folder in first.items()
    }
