"""Text for the user's terminal. Commands are written for a POSIX shell, or Windows' Command Prompt."""

import os
import re
import shlex
import shutil
import sys
from typing import TextIO


def say(text: object, stream: TextIO | None = None, end: str = "\n") -> None:
    """A name may not fit the stream's encoding, which is a narrow one in a pipe on Windows."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    try:
        print(str(text).encode(encoding, "replace").decode(encoding), end=end, file=stream, flush=True)
    except BrokenPipeError:
        # The reader has had enough, as `head` has. The work goes on, and Python flushes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def command(*words: object) -> str:
    if sys.platform != "win32":
        return shlex.join(map(str, words))
    # `subprocess.list2cmdline` would leave the `>` of a version bare, where it redirects.
    return " ".join(f'"{word}"' if re.search(r"[^\w.:\\/-]", word) else word for word in map(str, words))


def python(*words: object) -> str:
    """A command for the Python that is running."""
    is_on_path = os.path.normcase(shutil.which("python") or "") == os.path.normcase(sys.executable)
    return command("python" if is_on_path else sys.executable, *words)


def setting(variable: str, value: object = "") -> str:
    """No value removes the variable."""
    if sys.platform == "win32":
        return f'set "{variable}={value}"'
    return f"export {variable}={shlex.quote(str(value))}" if value else f"unset {variable}"


def renaming(old: object, new: object) -> str:
    return command("move" if sys.platform == "win32" else "mv", old, new)
