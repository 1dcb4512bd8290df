"""Run one cell on several targets, each from the same starting state."""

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

from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.comparing.comparison import Comparison, Row
from stencil_nb.runtime.report import Report
from stencil_nb.runtime.session import Session
from stencil_nb.runtime.state.reach import Reach
from stencil_nb.runtime.state.snapshot import Snapshot
from stencil_nb.runtime.targets import Options, known
from stencil_nb.runtime.targets import targets as all_targets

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
    contest = Contest(source, namespace, setup, lambda session: run_cell(session, source, namespace))
    try:
        return contest.run(targets, sweep)
    finally:
        contest.start.restore()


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


class _State(Snapshot):
    """With the random state that libraries draw on unnamed."""

    def __init__(self, reach: Reach) -> None:
        super().__init__(reach)
        self._random = np.random.get_state(legacy=False), random.getstate()

    def restore(self) -> None:
        super().restore()
        np.random.set_state(self._random[0])
        random.setstate(self._random[1])


class Contest:
    def __init__(
        self,
        source: str,
        namespace: dict[str, Any],
        setup: str,
        execute: Callable[[Session], object],
        options: Callable[[str], Options] = Options,
        muting: Muting = contextlib.nullcontext,
    ) -> None:
        """`muting` silences what a front end can show besides text."""
        self._namespace, self._setup, self._execute = namespace, setup, execute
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
        self.start = _State(reach)
        self._runs = 0

    def _reach(self) -> Reach:
        return Reach(self._code, self._namespace, self._own.co_names)

    def run(self, targets: Sequence[str] | None, sweep: Sweep | None) -> Comparison:
        """The namespace is left as after one run in NumPy."""
        if targets is None:
            names = [t.name for t in all_targets() if t.available and t.name in ("numba", "jax", "cupy")]
        else:
            names = [known(name) for name in ([targets] if isinstance(targets, str) else targets)]
        names = [name for name in dict.fromkeys(names) if name != "numpy"]
        variable, values = self._swept(sweep)
        # With a sweep, this run only gives the state to leave.
        first = self._once("numpy", {})
        after = _State(self._reach())
        rows: list[Row] = []
        try:
            for value in values or [None]:
                changes = {variable: value} if variable else {}
                plain = self._once("numpy", changes) if changes else first
                expected = self._arrays()
                rows.append(Row.of("numpy", value, plain, plain, plain, 0.0, ""))
                rows += [self._row(name, value, changes, plain, expected) for name in names]
        finally:
            self.start.restore()
            after.restore()
        return Comparison(rows, self._runs, variable)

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
        self._namespace.setdefault(name, values[0])
        if name not in Reach(self._code, self._namespace).scopes[id(self._namespace)][1]:
            raise CannotCompare(f"the cell does not read {name}: make the arrays from {name} inside it")
        return name, list(values)

    def _once(self, target: str, changes: dict[str, Any]) -> Report:
        session, self._runs = Session(self._options(target)), self._runs + 1
        with contextlib.ExitStack() as stack:
            if self._runs > 1:
                self.start.restore()
                stack.enter_context(self._muting())
                stack.enter_context(_muted())
            self._namespace.update(changes)
            if self._setup:
                run_cell(Session(Options("numpy")), self._setup, self._namespace)
            self._execute(session)
        return session.report

    def _arrays(self) -> dict[str, np.ndarray]:
        found = self._reach().found.values()
        return {
            path: np.array(v) for path, v in found if isinstance(v, np.ndarray) and v.dtype.kind in "biufc"
        }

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


def _names_set(code: types.CodeType) -> set[str]:
    codes = code, *(constant for constant in code.co_consts[-1:] if isinstance(constant, types.CodeType))
    return {
        step.argval for each in codes for step in dis.get_instructions(each) if step.opname == "STORE_NAME"
    }


def _gap(got: np.ndarray | None, want: np.ndarray) -> float:
    if got is None or got.shape != want.shape:
        return np.inf
    differs = (got != want) & ((got == got) | (want == want))
    with np.errstate(all="ignore"):
        gaps = np.abs(got[differs].astype(complex) - want[differs].astype(complex))
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
