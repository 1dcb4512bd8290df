"""Compile a capture's guards to the function that replays them. For `u *= 2 * dt`, in short:

    v3 = v0.get("u", MISSING)
    if not (type(v3) is ndarray and v3.shape == (64, 64) and ...):
        if (found := signature(v3)) != assumed: return Miss(found)
    v6 = v0.get("dt", MISSING)
    if not (type(v6) is float):
        if (found := signature(v6)) != assumed: return Miss(found)
    v9 = mul(2, v6)
    return [v0, v1, "u", v3, ...]

The commonest assumptions have a quick test, which is true only if they hold. Where it is false, the step's
own function decides. So a quick test may be stricter than its assumption, and no step needs one.
"""

import itertools
import operator
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state.aliasing import overlap_pattern
from stencil_nb.compile.capture.state.environment import MISSING, _identity_pattern, fetch, signature
from stencil_nb.compile.capture.state.guards import ANYTHING, RAISES, Guards, Step
from stencil_nb.system.straight_line import FunctionWriter

_MOST_COMPARED_IN_PAIRS = 10
_TELLING = {
    np.ndarray: {"shape": "==", "strides": "==", "dtype": "is", "flags.num": "=="},
    types.FunctionType: {"__code__": "is", "__module__": "is"},
}
"""Two objects of such a type have one signature if these attributes agree."""


@dataclass(slots=True)
class Miss:
    """An assumption has failed."""

    found: object
    """What there was in its place. None if a step has raised, or has failed to."""


Replay = Callable[[Sequence[object]], list[Any] | Miss]
"""From the roots to every entry's value."""


def replay_of(guards: Guards) -> Callable[[], Replay]:
    """Call this before the guards are closed. Many are never replayed, so the result compiles on demand."""
    return _GuardWriter(guards).function


class _GuardWriter(FunctionWriter):
    """It looks at the values that capture has met, and keeps none of the user's objects."""

    def __init__(self, guards: Guards) -> None:
        super().__init__("replay", "roots")
        self._samples, self._names = guards.values, ["None"] * len(guards.values)
        for entry, value in guards.constants.items():
            self._names[entry] = self.constant(value)
        for entry in range(len(guards.roots)):
            self._names[entry] = f"v{entry}"
            self.add(f"v{entry} = roots[{entry}]")
        self._arrays: set[int] = set()
        """The entries whose shapes have been tested."""
        self._miss = self.constant(Miss)
        self.add("try:", "    pass")
        for step in guards.steps:
            self.add(*(f"    {line}" for line in self._lines_for(step)))
        self.add("except Exception:", f"    return {self._miss}(None)", f"return [{', '.join(self._names)}]")
        self._samples = []

    def _lines_for(self, step: Step) -> list[str]:
        call = f"{self.constant(step.function)}({', '.join(self._names[arg] for arg in step.args)})"
        if step.expected is RAISES:
            return [f"try: {call}", "except Exception: pass", f"else: return {self._miss}(None)"]
        if step.expected is ANYTHING:
            self._names[step.entry] = f"v{step.entry}"
            return [f"v{step.entry} = {self._inlined(step) or call}"]
        assumed = self._names[step.entry] = self.constant(step.expected)
        quick = self._quick_test(step)
        differs = f"(found := {call}) != {assumed}"
        return [f"if {f'not ({quick}) and ' if quick else ''}{differs}: return {self._miss}(found)"]

    def _inlined(self, step: Step) -> str:
        """On a holder of another kind these raise, which is a miss."""
        if step.function is not fetch and step.function is not operator.getitem:
            return ""
        (holder, key), kind = (self._names[arg] for arg in step.args), type(self._samples[step.args[0]])
        if step.function is operator.getitem:
            return f"{holder}[{key}]"
        if kind is types.CellType and self._samples[step.entry] is not MISSING:
            return f"{holder}.cell_contents"
        return f"{holder}.get({key}, {self.constant(MISSING)})" if kind is dict else ""

    def _quick_test(self, step: Step) -> str:
        if step.function is signature:
            return self._has_signature(step.args[0], step.expected)
        if step.function is _identity_pattern:
            return self._have_identities(step.args)
        if step.function is overlap_pattern and not step.expected and self._arrays.issuperset(step.args):
            return " and ".join(f"{self._names[arg]}.flags.owndata" for arg in step.args)
        return ""

    def _has_signature(self, entry: int, assumed: Any) -> str:
        sample, name, constant = self._samples[entry], self._names[entry], self.constant
        kind, parts = type(sample), assumed if type(assumed) is tuple else (assumed,)
        if kind is np.ndarray:
            self._arrays.add(entry)
        if assumed is kind or kind in _TELLING:
            tests = [f"type({name}) is {constant(kind)}"]
            for attribute, relation in _TELLING.get(kind, {}).items():
                if attribute == "flags.num" and sample.flags.behaved:  # Who owns the memory does not matter.
                    attribute = "flags.behaved"
                tests.append(
                    f"{name}.{attribute} {relation} {constant(operator.attrgetter(attribute)(sample))}"
                )
            return " and ".join(tests)
        if parts[-1] is sample:
            return f"{name} is {constant(sample)}"
        if isinstance(parts[-1], weakref.ref):  # A class.
            return f"{name} is {constant(parts[-1])}() is not None"
        return f"type({name}) is {constant(parts[0])}()" if isinstance(parts[0], weakref.ref) else ""

    def _have_identities(self, entries: Sequence[int]) -> str:
        """Arrays of different shapes are different objects, and so are an array and anything else."""
        firsts: dict[int, int] = {}
        kinds: defaultdict[Hashable, list[str]] = defaultdict(list)
        tests = []
        for entry in entries:
            sample, name = self._samples[entry], self._names[entry]
            if id(sample) in firsts:
                tests.append(f"{name} is {self._names[firsts[id(sample)]]}")
            else:
                firsts[id(sample)] = entry
                kinds[sample.shape if entry in self._arrays else None].append(name)
        for names in kinds.values():
            if len(names) > _MOST_COMPARED_IN_PAIRS:
                tests.append(f"len({{{', '.join(f'id({name})' for name in names)}}}) == {len(names)}")
            else:
                tests += [f"{one} is not {other}" for one, other in itertools.combinations(names, 2)]
        return " and ".join(tests) or "True"
