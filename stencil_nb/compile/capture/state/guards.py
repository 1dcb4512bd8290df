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
`runtime/dispatch/guard_code.py` turns the steps into the function that replays them.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from stencil_nb.compile.errors import Decline, WouldRaise

ANYTHING, RAISES = object(), object()
_SPELT = int, float, str, type(None)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_ALLOW_FOR_LAG: set[Callable[..., Any]] = set()
LAGS = "a list or dict is read while the loop adds to it, beyond its length and its last few numbers"


class Step(NamedTuple):
    entry: int
    function: Callable[..., Any]
    args: tuple[int, ...]
    expected: object
    """The result that is assumed, or `ANYTHING`, or `RAISES`."""


def allows_for_lag(function: _Function) -> _Function:
    """Mark a function that may be given a container which lags behind the loop. See `effects/lists.py`."""
    _ALLOW_FOR_LAG.add(function)
    return function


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
        self.constants: dict[int, Any] = {}
        self.steps: list[Step] = []
        self._memo: dict[Hashable, HostValue] = {}
        self.lagging: Container[int] = ()
        """The identities of the containers that the loop adds to."""

    def constant(self, value: object, literal: bool = True) -> HostValue:
        """Sizes are not `literal`: they differ between grids that share generated code."""
        key: Any = (len(self.values),)
        if literal and isinstance(value, _SPELT):
            key = type(value), repr(value), literal
        if (known := self._memo.get(key)) is None:
            known = self._memo[key] = HostValue(self, self._append(value), literal)
            self.constants[known.entry] = value
        return known

    def apply(self, function: Callable[..., Any], *args: HostValue) -> HostValue:
        """Call a function that has no effects, now and on every replay."""
        key = (function, *[arg.entry for arg in args])
        if key not in self._memo:
            value = self._call(function, args)
            if all(arg.literal for arg in args):
                return self.constant(value)
            entry = self._append(value)
            self.steps.append(Step(entry, function, tuple(arg.entry for arg in args), ANYTHING))
            self._memo[key] = HostValue(self, entry, varying=any(arg.varying for arg in args))
        return self._memo[key]

    def assume(self, function: Callable[..., Any], *args: HostValue) -> Any:
        """Call a function that has no effects, and rely on its giving the same result from now on."""
        key = ("assume", function, *[arg.entry for arg in args])
        if key not in self._memo:
            value = self._call(function, args)
            entry = self._append(value)
            if not all(arg.literal for arg in args):
                self.steps.append(Step(entry, function, tuple(arg.entry for arg in args), value))
            self._memo[key] = HostValue(self, entry)
        return self._memo[key].value

    def _call(self, function: Callable[..., Any], args: tuple[HostValue, ...]) -> Any:
        if self.lagging and function not in _ALLOW_FOR_LAG and any(id(a.value) in self.lagging for a in args):
            raise Decline(LAGS)
        try:
            return function(*[self.values[arg.entry] for arg in args])
        except Exception as error:
            self.steps.append(Step(self._append(None), function, tuple(arg.entry for arg in args), RAISES))
            raise WouldRaise(error) from None

    def has_looked_into(self, container: object) -> bool:
        steps = (step for step in self.steps if step.function not in _ALLOW_FOR_LAG)
        return any(self.values[arg] is container for step in steps for arg in step.args)

    def _append(self, value: object) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def close(self) -> None:
        """Let go of the user's objects: guards last as long as the process does."""
        self.values = []
        self._memo.clear()

    def steps_of(self, function: Callable[..., Any]) -> list[Step]:
        return [step for step in self.steps if step.function is function]

    def still_holds(self, values: list[Any], besides: Callable[..., Any]) -> bool:
        """Whether the objects of a replay still give the truths, counts and tables that they gave then."""
        for entry, function, args, expected in self.steps:
            then = values[entry]
            if function is not besides and expected is not RAISES and type(then) in (bool, int, bytes):
                try:
                    if function(*(values[arg] for arg in args)) != then:
                        return False
                except Exception:
                    return False
        return True
