"""Guards: what a capture assumed about the user's objects, as a list of steps that can be run again.

Capture never reads a value from outside directly. It asks `Guards` to call a function on earlier *entries*,
starting from the roots, and the result is a new entry. `apply` only records the step. `assume` also records
the result, which every later replay must give again. For `u *= 2 * dt`:

    u = fetch(globals, "u")       apply
    signature(u)                  assume: float64, this shape, these strides
    dt = fetch(globals, "dt")     apply
    signature(dt)                 assume: a float, of any value
    c = mul(2, dt)                apply: `c` is passed to the kernel, so a new `dt` compiles nothing

A replay before each launch thus tests the assumptions, and yields the arguments of the compiled code. Scalar
arithmetic that no iteration changes is done here too, by Python itself, so the result is exactly Python's.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stencil_nb.compile.errors import WouldRaise

_ANYTHING, _RAISES = object(), object()


def itself(value: Any) -> Any:
    """To assume this is to assume the value."""
    return value


@dataclass(frozen=True)
class HostValue:
    """A host value: one that Python has before compiled code starts. It is an entry of the guards."""

    guards: Guards
    entry: int
    literal: bool = False
    """Written in the source, so generated code may contain it."""
    varying: bool = False
    """Expected to differ on the next launch, so better passed than assumed."""

    @property
    def value(self) -> Any:
        return self.guards.values[self.entry]


class Guards:
    def __init__(self, roots: Sequence[object]) -> None:
        self.values: list[Any] = list(roots)
        self.roots = [HostValue(self, entry) for entry in range(len(roots))]
        self._constants: list[Any] = [None] * len(roots)
        self._steps: list[tuple[int, Callable[..., Any], tuple[int, ...], object]] = []
        self._memo: dict[Hashable, HostValue] = {}

    def constant(self, value: object, literal: bool = True) -> HostValue:
        """Sizes are not `literal`: they differ between grids that share generated code."""
        scalar = isinstance(value, int | float | str | None)
        key: Any = (type(value), repr(value), literal) if scalar and literal else (len(self.values),)
        if key not in self._memo:
            self._memo[key] = HostValue(self, self._append(value, value), literal)
        return self._memo[key]

    def apply(self, function: Callable[..., Any], *args: HostValue) -> HostValue:
        """Call a function that has no effects, now and on every replay."""
        key = (function, *(arg.entry for arg in args))
        if key not in self._memo:
            value = self._call(function, args)
            if all(arg.literal for arg in args):
                return self.constant(value)
            entry = self._append(value, None)
            self._steps.append((entry, function, tuple(arg.entry for arg in args), _ANYTHING))
            self._memo[key] = HostValue(self, entry, varying=any(arg.varying for arg in args))
        return self._memo[key]

    def assume(self, function: Callable[..., Any], *args: HostValue) -> Any:
        """Call a function that has no effects, and rely on its giving the same result from now on."""
        key = ("assume", function, *(arg.entry for arg in args))
        if key not in self._memo:
            value = self._call(function, args)
            entry = self._append(value, None)
            if not all(arg.literal for arg in args):
                self._steps.append((entry, function, tuple(arg.entry for arg in args), value))
            self._memo[key] = HostValue(self, entry)
        return self._memo[key].value

    def _call(self, function: Callable[..., Any], args: tuple[HostValue, ...]) -> Any:
        try:
            return function(*(arg.value for arg in args))
        except Exception as error:
            self._steps.append(
                (self._append(None, None), function, tuple(arg.entry for arg in args), _RAISES)
            )
            raise WouldRaise(error) from None

    def _append(self, value: object, constant: object) -> int:
        self.values.append(value)
        self._constants.append(constant)
        return len(self.values) - 1

    def close(self) -> None:
        """Let go of the user's objects: guards last as long as the process does."""
        self.values = []
        self._memo.clear()

    def steps_of(self, function: Callable[..., Any], values: list[Any]) -> Iterator[tuple[list[Any], Any]]:
        """The arguments and the result of each call of this function, in a replay that gave `values`."""
        for entry, called, args, _ in self._steps:
            if called is function:
                yield [values[arg] for arg in args], values[entry]

    def still_holds(self, values: list[Any], besides: Callable[..., Any]) -> bool:
        """Whether the objects of a replay still give the truths and counts that they gave then."""
        for entry, function, args, expected in self._steps:
            then = values[entry]
            if function is not besides and expected is not _RAISES and type(then) in (bool, int):
                try:
                    if function(*(values[arg] for arg in args)) != then:
                        return False
                except Exception:
                    return False
        return True

    def replay(self, roots: Sequence[object]) -> list[Any] | None:
        """Every entry's value for these roots, or None if an assumption fails."""
        values = self._constants.copy()
        values[: len(roots)] = roots
        fetch = values.__getitem__
        for entry, function, args, expected in self._steps:
            try:
                values[entry] = value = function(*map(fetch, args))
            except Exception:
                if expected is _RAISES:
                    continue
                return None
            if expected is not _ANYTHING and value != expected:
                return None
        return values
