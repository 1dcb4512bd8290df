"""Run a file as `python FILE` does, with its array work compiled."""

import builtins
import contextlib
import importlib.machinery
import importlib.util
import linecache
import os
import signal
import sys
import types
from collections.abc import Sequence

from stencil_nb.commands import BadInput
from stencil_nb.compile.errors import CompileError, TargetError
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.tracebacks import entries, strip_our_frames


def run_script(file: str, contents: bytes, arguments: Sequence[str], options: Options, quiet: bool) -> int:
    """The exit status. The process becomes the script's, since its threads and `atexit` outlive this."""
    filename, source = os.path.abspath(file), _decoded(file, contents)
    # The compiler reads functions from here, and the file may be a pipe, or be edited while it runs.
    lines = [f"{line}\n" for line in source.removesuffix("\n").split("\n")]
    linecache.cache[filename] = len(source), None, lines, filename
    namespace = _become_main(filename)
    sys.argv = [file, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    session = Session(options)
    try:
        run_cell(session, source, namespace, filename)
    except SystemExit as leaving:
        status = _conclude(session.report, quiet)
        if leaving.code not in (None, 0):
            raise
        return status
    except BaseException as error:
        failure = error
    else:
        return _conclude(session.report, quiet)
    in_script = any(entry.tb_frame.f_globals is namespace for entry in entries(failure.__traceback__))
    if in_script or isinstance(failure, SyntaxError | CompileError | TargetError | KeyboardInterrupt):
        strip_our_frames(failure)  # A fault of our own keeps its traceback.
    sys.excepthook(type(failure), failure, failure.__traceback__)
    return 128 + signal.SIGINT if isinstance(failure, KeyboardInterrupt) else 1


def _decoded(file: str, contents: bytes) -> str:
    if b"\0" in contents:
        raise BadInput(f"{file} is not Python source: it has null bytes, as binary files and UTF-16 do")
    try:
        return importlib.util.decode_source(contents)
    except (SyntaxError, UnicodeDecodeError, LookupError) as error:
        raise BadInput(f"cannot decode {file}: {error}. Save it as UTF-8.") from None


def _become_main(filename: str) -> dict[str, object]:
    """Pickle, dataclasses and multiprocessing look the script up by this name."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(
        __file__=filename,
        __cached__=None,
        __annotations__={},
        __builtins__=builtins,
        __loader__=importlib.machinery.SourceFileLoader("__main__", filename),
    )
    return vars(main)


def _conclude(report: Report, quiet: bool) -> int:
    if report.difference or not quiet:
        with contextlib.suppress(OSError, ValueError):  # The script may have closed either.
            sys.stdout.flush()
            print(report, file=sys.stderr)
    return 1 if report.difference else 0
