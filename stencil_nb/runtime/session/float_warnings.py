"""Warn of overflows, divisions by zero and invalid values as NumPy does.

Compiled code gives only *signs* of such errors: a sticky flag, or a new infinity, once for each batch of
iterations. Some signs are false, as when a kernel computes the elements that a mask leaves out. So the host
rolls back to a checkpoint, finds the first iteration with a sign, and *replays* that iteration in NumPy,
which then warns in its own words or stays silent. A short run on large arrays cannot afford a checkpoint.
There the warning is worded from the sign and the program's operations.
"""

import functools
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from stencil_nb.compile.errors import Span
from stencil_nb.compile.float_errors import NO_ERROR, Census, FloatError
from stencil_nb.compile.ir.hazards import Hazards, Source
from stencil_nb.runtime.session.error_state import WORDING, ErrorState

_FREE_BYTES, _LEAST_CHECKPOINT = 1 << 20, 1 << 14
"""A region may always copy this much, and is charged at least that for each checkpoint."""
_WORK_PER_BYTE = 750
"""The additions that pay for copying a byte more. Checkpoints then take about 1% of the time."""
_WORK_PER_BATCH = 2 * 10**9
_MOST_REPLAYS, _REPLAY_SECONDS = 64, 0.05
"""For each kind of error in a region. One that goes on for longer has been warned of, or is false."""
_LONGEST_REPLAY = 0.5
"""In seconds. An iteration that would take NumPy longer is not replayed."""
_EXACT_IF_TINY = "add", "subtract", "cosh", "sinh", "expm1"

Unreplayed = tuple[Hashable, FloatError, list[Source]]
"""A warning: what tells it from a run's others, its kind, and the operations that it may have come from."""


@dataclass
class ReplayLedger:
    """The work, checkpoints and replays of one region, in one run of a cell or in all calls of a function."""

    work: int = 0
    copied: int = 0
    replays: Counter[FloatError] = field(default_factory=Counter)
    muted: FloatError = NO_ERROR
    """The kinds that have used up their replays."""
    is_suspect: bool = False
    """Its last batch showed a sign, so the next is worth a checkpoint."""


class PendingWarnings:
    """One run's warnings that no replay has given. They wait for the loop's end, since a replay still may."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, Callable[[], None]] = {}
        self._given: set[Hashable] = set()

    def add(self, found: Iterable[Unreplayed], namespace: dict[str, Any]) -> None:
        for key, kind, sources in found:
            if key not in self._given:
                self._waiting[key] = functools.partial(_warn, kind, sources, namespace)

    def withdraw(self, key: Hashable) -> None:
        self._given.add(key)
        self._waiting.pop(key, None)

    def flush(self) -> None:
        while self._waiting:
            key = next(iter(self._waiting))
            self._given.add(key)
            self._waiting.pop(key)()


def _warn(kind: FloatError, sources: list[Source], namespace: dict[str, Any]) -> None:
    first = sources[0][1]
    names = list(dict.fromkeys(name for name, _ in sources))
    lines = sorted({span.line for _, span in sources if span.filename == first.filename})
    what = WORDING.get(kind, "overflow, divide by zero or invalid value")
    place = " or ".join(names) + (f", on one of lines {lines[0]} to {lines[-1]}" if lines[1:] else "")
    message, module = f"{what} encountered in {place}", namespace.get("__name__", "<string>")
    if module == "stencil_nb.distributed.operations":  # It stands for one of NumPy's functions.
        return warn_at_users_line(message)
    registry = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, RuntimeWarning, first.filename, first.line, module, registry)


def warn_at_users_line(message: str) -> None:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    levels = (k for k, name in enumerate(modules, 1) if not name.startswith(("stencil_nb.", "numpy.")))
    warnings.warn(message, RuntimeWarning, next(levels, 1))


@dataclass(frozen=True)
class WarningPolicy:
    """For a region: which batches get a checkpoint, which signs get a replay, and which are believed."""

    state: ErrorState
    hazards: Hazards
    ledger: ReplayLedger
    work: int
    """Of an iteration, in additions."""
    numpy_seconds: float
    """About what NumPy needs for an iteration."""
    can_roll_back: bool

    @property
    def can_replay(self) -> bool:
        return self.numpy_seconds < _LONGEST_REPLAY

    def goes_without_checkpoint(self, saved_bytes: int) -> bool:
        """Whether `iterations_to_cover` is sure to give 0. It is so for most launches of a small region."""
        ledger = self.ledger
        if self.state.can_raise or ledger.is_suspect or not ledger.work:
            return False
        if not (self.can_roll_back and self.numpy_seconds < _LONGEST_REPLAY):
            return True
        spent = ledger.copied + (saved_bytes if saved_bytes > _LEAST_CHECKPOINT else _LEAST_CHECKPOINT)
        return ledger.copied > 0 and spent > _FREE_BYTES + ledger.work // _WORK_PER_BYTE

    def iterations_to_cover(self, saved_bytes: int, planned_iterations: int) -> int:
        """How many iterations to run after a checkpoint of this size, or 0 if it is not worth taking."""
        ledger, hazards, cost = self.ledger, self.hazards, max(saved_bytes, _LEAST_CHECKPOINT)
        iterations = self.batch(saved_bytes)
        if self.state.can_raise:
            return iterations
        if not (self.can_roll_back and self.can_replay):
            return 0
        earned = ledger.work if ledger.copied else max(ledger.work, planned_iterations * self.work)
        if not (ledger.is_suspect or ledger.copied + cost <= _FREE_BYTES + earned // _WORK_PER_BYTE):
            # Signs that may be false are mostly there from the start, so one iteration tells.
            is_doubtful = hazards.has_poles and (hazards.is_predicated or hazards.may_drop_nan)
            iterations = int(is_doubtful and not ledger.work)
        ledger.copied += cost * bool(iterations)
        return iterations

    def batch(self, saved_bytes: int) -> int:
        return 1 + max(_WORK_PER_BATCH, 2 * _WORK_PER_BYTE * saved_bytes) // self.work

    def wants_replay(self, signs: FloatError) -> bool:
        return bool(signs & self.state.watched & ~self.ledger.muted)

    def replaying(self, signs: FloatError, pending: PendingWarnings) -> None:
        ledger = self.ledger
        for kind in signs & self.state.watched:
            ledger.replays[kind] += 1
            # A device does not tell the kinds apart, so they share the replays of three.
            share = ledger.replays[kind] / (3 if kind is FloatError.NOT_FINITE else 1)
            if ledger.replays[kind] >= _MOST_REPLAYS or share * self.numpy_seconds >= _REPLAY_SECONDS:
                ledger.muted |= kind
            if kind is not FloatError.NOT_FINITE:  # An earlier one's infinities spread with no new warning.
                pending.withdraw((self.hazards, kind))

    def ran(self, iterations: int, signs: FloatError) -> None:
        """Iterations that stand have shown these signs."""
        self.ledger.work += iterations * self.work
        self.ledger.is_suspect = bool(signs) and self.wants_replay(signs)

    def believed(self, signs: FloatError, census: Callable[[], Census]) -> Iterator[Unreplayed]:
        """What to warn of for such signs. `census` counts in all that the program holds."""
        for kind in signs & self.state.watched:
            if (sources := self._sources(kind)) and self._is_credible(kind, signs, census):
                yield (self.hazards, kind), kind, sources

    def believed_of_the_host(self, signs: FloatError, span: Span) -> Iterator[Unreplayed]:
        """For the errors of the scalar arithmetic that the host has done ahead."""
        for kind in signs & self.state.watched if not self.hazards.is_predicated else ():
            yield (span, kind), kind, [("scalar arithmetic", span)]

    def _sources(self, kind: FloatError) -> list[Source]:
        hazards = self.hazards
        if kind is FloatError.NOT_FINITE:
            return list(dict.fromkeys(source for sources in hazards.sources.values() for source in sources))
        if kind is FloatError.UNDERFLOW:
            return [each for each in hazards.sources[FloatError.OVERFLOW] if each[0] not in _EXACT_IF_TINY]
        return list(hazards.sources[kind] or (hazards.on_infinities if kind is FloatError.INVALID else ()))

    def _is_credible(self, kind: FloatError, signs: FloatError, census: Callable[[], Census]) -> bool:
        hazards = self.hazards
        if kind is FloatError.NOT_FINITE:
            is_all_watched = all(each in self.state.watched for each in WORDING)
            return is_all_watched and FloatError.HELD_BEFORE not in signs
        if kind is FloatError.UNDERFLOW:
            return not hazards.is_predicated
        may_be_a_comparison = kind is FloatError.INVALID and hazards.compares
        if not (hazards.is_predicated or may_be_a_comparison):
            return True
        if kind in self.ledger.muted:
            return False
        infinities, nans = census()
        if may_be_a_comparison and not hazards.sources[kind]:
            return bool(nans and (infinities or FloatError.OVERFLOW in signs))
        # A NaN that was there to compare is there still, so with none the flag is no comparison's.
        return bool(infinities or nans) or not hazards.is_predicated
