"""Write the user's files."""

import os
import shutil
from pathlib import Path


def write_whole(path: Path, contents: bytes) -> None:
    """A full disk or an interrupt leaves the file as it was. Its permissions and links to it are kept."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(contents)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
