"""Run one cell on several targets, each from the same starting state.

The runs take turns on the user's own objects, which are put back in between. That would undo the writes of
others, so a cell that shares state with a file, a process or a thread is timed on a private copy instead.
"""

import contextlib
import dis
import io
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state.ownership import is_private
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.comparing.comparison import Comparison, Row
from stencil_nb.runtime.reach.reachable import Reach
from stencil_nb.runtime.reach.sharing import SharedState, is_mapped_for_writing
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options, known
from stencil_nb.runtime.session.targets import targets as all_targets
from stencil_nb.runtime.snapshots.elements import sparse_copy
from stencil_nb.runtime.snapshots.pages import bytes_in_use, parts_in_use
from stencil_nb.runtime.snapshots.private_copy import MOST_MAPPED_BYTES, CannotIsolate, PrivateCopy
from stencil_nb.runtime.snapshots.snapshot import Snapshot

Sweep = Mapping[str, Sequence[Any]]
Muting = Callable[[], contextlib.AbstractContextManager[Any]]


class CannotCompare(ValueError):
    pass


def compare(
    source: str,
    namespace: dict[str, Any],
    targets: Sequence[str] | None = None,
    *,
    sweep: Sweep | None = None,
    setup: str = "",
) -> Comparison:
    """Run `source` on NumPy and on each target, from the same state, and leave the namespace as it was.

    `sweep={"n": [64, 128, 256]}` repeats that with each value of one variable. `setup` is run before
    `source`, untimed, and can make the arrays from it. Only the first run prints anything.
    """
    if not isinstance(source, str) or not isinstance(namespace, dict):
        raise TypeError("compare takes a string of Python code and a dict, such as globals()")
    comparer = Comparer(source, namespace, setup, None)
    try:
        return comparer.run(targets, sweep)
    finally:
        comparer.start.restore()


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    plots = sys.modules.get("matplotlib.pyplot")
    figures = set(plots.get_fignums()) if plots else set()
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        if plots:
            for number in set(plots.get_fignums()) - figures:
                plots.close(number)


class _State:
    """A snapshot, with the random state that libraries draw on unnamed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._random = snapshot, (np.random.get_state(legacy=False), random.getstate())

    def restore(self) -> None:
        self._snapshot.restore()
        np.random.set_state(self._random[0])
        random.setstate(self._random[1])


class Comparer:
    def __init__(
        self,
        source: str,
        namespace: dict[str, Any],
        setup: str,
        execute: Callable[[Session], object] | None,
        options: Callable[[str], Options] = Options,
        muting: Muting = contextlib.nullcontext,
    ) -> None:
        """`execute` runs the cell in the notebook, which then keeps the effects of one run.

        `muting` silences what a front end can show besides text.
        """
        self._source, self._namespace, self._setup, self._execute = source, namespace, setup, execute
        self._options, self._muting = options, muting
        self._own = compile(source, "<cell>", "exec", dont_inherit=True)
        self._code: types.CodeType = self._own.replace(
            co_consts=(*self._own.co_consts, compile(setup, "<setup>", "exec", dont_inherit=True))
        )
        reach = Reach(self._code, namespace)
        for path, value in reach.foreign.items():
            if hasattr(value, "__next__") and not isinstance(value, io.IOBase):
                raise CannotCompare(
                    f"{path} is an iterator, which cannot be put back for another run: make it a list"
                )
        self._runs, self._notebook = 0, namespace
        self._others = SharedState()
        self._private: PrivateCopy | None = None
        shared = [path for path, value in reach.found.values() if is_mapped_for_writing(value)]
        if not shared:
            snapshot = Snapshot(reach)
            shared = snapshot.leave_to(self._others)
        if shared:
            self._private = _private_copy(self._code, namespace, shared[0])
            self._namespace, snapshot = self._private.namespace, self._private.start
        self.start = _State(snapshot)

    def _reach(self) -> Reach:
        if self._private:
            return self._private.reach()
        return Reach(self._code, self._namespace, self._own.co_names)

    def run(self, targets: Sequence[str] | None, sweep: Sweep | None) -> Comparison:
        """The namespace is left as after one run in NumPy."""
        if targets is None:
            names = [t.name for t in all_targets() if t.available and t.name in ("numba", "jax", "cupy")]
        else:
            names = [known(name) for name in ([targets] if isinstance(targets, str) else targets)]
        names = [name for name in dict.fromkeys(names) if name != "numpy"]
        was_set = all(name in self._notebook for name in sweep or ())
        variable, values = self._swept(sweep)
        left = self._what_is_left(variable, was_set)
        # With a sweep, this run only gives the state to leave.
        first = self._once("numpy", {})
        snapshot = Snapshot(self._reach())
        snapshot.leave_to(self._others)
        after = _State(snapshot)
        rows: list[Row] = []
        try:
            for value in values or [None]:
                changes = {variable: value} if variable else {}
                is_elsewhere = bool(self._private and self._execute)
                plain = self._once("numpy", changes) if changes or is_elsewhere else first
                expected = {path: sparse_copy(array) for path, array in self._arrays().items()}
                rows.append(Row.of("numpy", value, plain, plain, plain, 0.0, ""))
                rows += [self._row(name, value, changes, plain, expected) for name in names]
        finally:
            self.start.restore()
            after.restore()
        return Comparison(rows, self._runs, variable, left)

    def _what_is_left(self, swept: str, was_set: bool) -> str:
        if not self._execute:
            return "The variables are as they were before."
        size = ""
        if swept:
            origin = "its value before the sweep" if was_set else "the sweep's first value"
            size = f", with {swept} = {self._notebook[swept]} ({origin})"
        return f"The variables now hold the result of one run in NumPy{size}. The other runs were undone."

    def _swept(self, sweep: Sweep | None) -> tuple[str, list[Any]]:
        if not sweep:
            return "", []
        if len(sweep) != 1 or not all(map(len, sweep.values())):
            raise CannotCompare('a sweep is one variable with its values, such as {"n": [64, 128]}')
        ((name, values),) = sweep.items()
        if name in _names_set(self._code):
            raise CannotCompare(
                f"the cell sets {name} itself, which would undo the sweep: set it in an earlier cell"
            )
        for namespace in self._namespace, self._notebook if self._execute else {}:
            namespace.setdefault(name, values[0])
        if name not in Reach(self._code, self._namespace).scopes[id(self._namespace)][1]:
            raise CannotCompare(f"the cell does not read {name}: make the arrays from {name} inside it")
        return name, list(values)

    def _once(self, target: str, changes: dict[str, Any]) -> Report:
        session, self._runs = Session(self._options(target), insists=True), self._runs + 1
        with contextlib.ExitStack() as stack:
            if self._runs > 1:
                self.start.restore()
                stack.enter_context(self._muting())
                stack.enter_context(_muted())
            self._namespace.update(changes)
            if self._setup:
                run_cell(Session(Options("numpy")), self._setup, self._namespace)
            if self._execute and (self._runs == 1 or not self._private):
                self._execute(session)
            else:
                run_cell(session, self._source, self._namespace)
        return session.report

    def _arrays(self) -> dict[str, np.ndarray]:
        found = self._reach().found.values()
        arrays = {path: np.asarray(value) for path, value in found if isinstance(value, np.ndarray)}
        return {path: array for path, array in arrays.items() if _is_compared(array)}

    def _row(
        self, target: str, value: Any, changes: dict[str, Any], plain: Report, expected: dict[str, np.ndarray]
    ) -> Row:
        try:
            cold, warm = (self._once(target, changes) for _ in range(2))
        except Exception as error:
            return Row(target, value, error=f"{type(error).__name__}: {error}")
        got = self._arrays()
        gaps = [(_gap(got.get(path), want), path) for path, want in expected.items()]
        gap, path = max(gaps, default=(0.0, ""))
        return Row.of(target, value, cold, warm, plain, gap, path if gap else "")


def _private_copy(code: types.CodeType, namespace: dict[str, Any], shared: str) -> PrivateCopy:
    try:
        return PrivateCopy(code, namespace, shares_foreign=True)
    except CannotIsolate as error:
        raise CannotCompare(
            f"{shared} is shared with a file, a process or a thread, so the targets run on a copy of the "
            f"variables, and {error.obstacle}. {error.advice}."
        ) from None


def _is_compared(array: np.ndarray) -> bool:
    """A file that the cell maps for itself is left out if it is huge, and so is any that it cannot write."""
    if array.dtype.kind not in "biufc":
        return False
    return is_private(array) or (array.flags.writeable and bytes_in_use(array) <= MOST_MAPPED_BYTES)


def _names_set(code: types.CodeType) -> set[str]:
    codes = code, *(constant for constant in code.co_consts[-1:] if isinstance(constant, types.CodeType))
    steps = (step for each in codes for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname == "STORE_NAME"}


def _gap(got: np.ndarray | None, want: np.ndarray) -> float:
    if got is None or got.shape != want.shape:
        return np.inf
    return max((_gap_in_part(got[part], want[part]) for part in parts_in_use(got, want)), default=0.0)


def _gap_in_part(got: np.ndarray, want: np.ndarray) -> float:
    differs = (got != want) & ((got == got) | (want == want))
    with np.errstate(all="ignore"):
        gaps = np.abs(got[differs].astype(complex) - want[differs].astype(complex))
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
