"""Tell the files of Python and of installed packages from the user's, by where they lie."""

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterable

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
"""Wherever they are, since `PYTHONPATH` and `.pth` files bring in those of other environments."""


class Installation:
    def __init__(self, folders: Iterable[str], paths: types.ModuleType = os.path) -> None:
        """`folders` hold libraries, and may be zip files. `paths` is `posixpath` or `ntpath`."""
        self._paths = paths
        self._folders = tuple(form + paths.sep for folder in folders for form in self._forms(folder))

    def _forms(self, path: str) -> set[str]:
        """As it is written, and with its links followed. Installers such as Nix and Spack link both ways."""
        paths = self._paths
        return {paths.normcase(form) for form in (paths.normpath(path), paths.realpath(path))}

    def holds(self, filename: str) -> bool:
        if filename.startswith("<") or not self._paths.isabs(filename):
            return filename.startswith("<frozen ")
        return any(
            form.startswith(self._folders) or _PACKAGE_FOLDERS.intersection(form.split(self._paths.sep)[:-1])
            for form in self._forms(filename)
        )


@functools.cache
def this_installation() -> Installation:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders.append(os.path.join(sys.base_exec_prefix, "DLLs"))
    zipped = f"python{sys.version_info.major}{sys.version_info.minor}.zip"
    return Installation([*folders, *(entry for entry in sys.path if os.path.basename(entry) == zipped)])
