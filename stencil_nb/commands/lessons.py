"""Copy the lessons to a student's folder.

A record in the folder holds the digest of each file as it was handed out. So a new release can replace
the files that are untouched, and never replaces any other.
"""

import enum
import hashlib
import json
import os
from pathlib import Path

from stencil_nb.commands.files import write_whole

_RECORD = ".stencil-nb-lessons.json"


class Outcome(enum.Enum):
    COPIED = "Copied"
    UPDATED = "Updated, since you had not changed them"
    CURRENT = "Already up to date"
    KEPT = "Kept with your changes"
    KEPT_OLDER = "Kept with your changes, though this release has another version"


def lesson_files(source: Path) -> list[Path]:
    """In the order of their names, which puts the first lesson first."""
    return sorted(source.glob("[!.]*.ipynb"))


def hand_out(source: Path, folder: Path) -> dict[str, Outcome]:
    """What became of each file, by its name."""
    folder.mkdir(parents=True, exist_ok=True)
    if folder.samefile(source):
        return {path.name: Outcome.CURRENT for path in lesson_files(source)}
    before = _read_record(folder)
    record, outcomes = dict(before), {}
    for path in lesson_files(source):
        contents, copy = path.read_bytes(), folder / path.name
        outcome = outcomes[path.name] = _outcome(copy, _digest(contents), before.get(path.name))
        if outcome in (Outcome.COPIED, Outcome.UPDATED):
            write_whole(copy, contents)
        if outcome not in (Outcome.KEPT, Outcome.KEPT_OLDER):
            record[path.name] = _digest(contents)
    if record != before:
        write_whole(folder / _RECORD, json.dumps(record, indent=1).encode())
    return outcomes


def _outcome(copy: Path, latest: str, handed_out: str | None) -> Outcome:
    if not os.path.lexists(copy):
        return Outcome.COPIED
    present = _digest(copy.read_bytes()) if copy.is_file() else ""
    if present == latest:
        return Outcome.CURRENT
    if present == handed_out and not copy.is_symlink():
        return Outcome.UPDATED
    return Outcome.KEPT if handed_out in (latest, None) else Outcome.KEPT_OLDER


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _read_record(folder: Path) -> dict[str, str]:
    """Without one, every file that differs counts as the student's."""
    try:
        record = json.loads((folder / _RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
