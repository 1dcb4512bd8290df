"""The state of a capture: the statements so far, and what each location holds.

Handlers emit IR through the `Builder`, with `allocate`, `assign`, `let`, `reduce` and `check`. The statements
go to the current `Path`. Each side of a branch, and the body of a loop, is captured on a fork of that path.
"""

from __future__ import annotations

import contextlib
import enum
import math
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stencil_nb.compile.capture.state.binding_order import mark_of
from stencil_nb.compile.capture.state.channels import OpenChannel
from stencil_nb.compile.capture.state.environment import MAX_NDIM, Environment, Location, Restart
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    MAX_TABLE,
    Array,
    Masked,
    Tagged,
    Unknown,
    Value,
    is_within,
    supported,
)
from stencil_nb.compile.errors import Decline, Span, WouldRaise
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.nodes import UNNAMED

_SURE_BYTES = 1 << 30
"""NumPy is taken to get this much memory."""


class Products(enum.Enum):
    """How the target does large products of matrices."""

    IN_LIBRARY = enum.auto()
    COMPILED = enum.auto()
    """It has fast kernels of its own for them, so they are not left to BLAS."""
    ON_RANKS = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Mode:
    """How to capture, whatever the code. Each `Region` is one of these."""

    estimating: bool = False
    """The program is only measured, never run, so statements with no compiled form are left out."""
    products: Products = Products.IN_LIBRARY
    """Read it through `Builder.products`."""
    compiles_both_sides: bool = False
    """In a loop, the side of an `if` that is not taken has to compile too: another rank may take it."""
    around_helper: Callable[[types.CodeType, list[ir.Statement]], contextlib.AbstractContextManager[None]] = (
        lambda helper, block: contextlib.nullcontext()
    )
    """Entered while a function is inlined into a block. It may decline."""


@dataclass
class Path:
    """One way through the code."""

    block: list[ir.Statement] = field(default_factory=list)
    bindings: dict[Location, Value] = field(default_factory=dict)
    """The locations that the region has written."""
    retired: set[ir.Buffer] = field(default_factory=set)
    """Buffers whose memory may now go by another name too, which would hide a dependence."""

    def fork(self) -> Path:
        return Path([], dict(self.bindings), set(self.retired))


@dataclass(eq=False)
class Head:
    """The top of a loop that is being captured."""

    counter: ir.Var
    bindings: dict[Location, Value]
    read: set[Location] = field(default_factory=set)
    """The locations that an iteration reads before it writes them."""


class Builder:
    def __init__(self, env: Environment, span: Span, mode: Mode, has_no_host: bool = False) -> None:
        self.mode = mode
        self.has_no_host = has_no_host
        """Whether all has to be one program, with no Python to run an outermost loop or to come after it."""
        self.is_resumable = False
        """Whether the region is a loop, so that Python can take over an iteration that does not compile."""
        self.env = env
        self.guards = env.guards
        self.span = span
        """The statement that is being captured."""
        self.path = Path()
        self.parameters: dict[int, ir.Var] = {}
        """For each entry of the guards that compiled code reads: the variable that passes it."""
        self.tagged: dict[Location, Tagged] = {}
        """The locations whose value after the region depends on the path taken. See `syntax/joins.py`."""
        self.guesses: dict[tuple[Location, Hashable], Value] = {}
        """For a location that is `Unknown` after a join: what one side left there."""
        self.loops: list[Head] = []
        """The loops around the current statement, the outermost first."""
        self.sums: set[np.dtype] = set()
        """The types of float that are added in an order of our own."""
        self.numpy_scalars: set[ir.Var] = set()
        """The results of ufuncs. Only these follow NumPy's rules for warnings."""
        self.made_ahead: dict[int, tuple[HostValue, str]] = {}
        """The entries of objects that the guards make once, for all iterations. Nothing may change those.

        Each has an object of the user's that it comes from, and a name for how.
        """
        self.silent: set[ir.Buffer] = set()
        """The results of library code that gives no warning of a floating-point error."""
        self.has_masks = False
        """Whether elements are computed that NumPy's selection leaves out."""
        self.has_garbage = False
        """Whether `np.empty` is called."""
        self.finished_calls: set[Hashable] = set()
        """Calls whose variables stay bound for the sake of closures."""
        self.listed: set[Hashable] = set()
        """The lists whose items have all been taken at once."""
        self.gone_through: set[Value] = set()
        """The same for the lists that the region has made."""
        self.outermost: list[ir.Var] = []
        """The counters of the user's loops that no other loop encloses."""
        self.extents: dict[ir.Var, Callable[[], range]] = {}
        """For each counter with fixed bounds: a function that assumes them."""
        self.pinned: dict[ir.Var, range] = {}
        """The counters whose bounds have been assumed, each with its values."""
        self.foldable: dict[ir.Var, HostValue] = {}
        """Integer parameters that an index may assume."""
        self.positions: dict[tuple[ir.Var, int], ir.Let] = {}
        """For an index and an axis's length: the index from the start. `u[i] += 1` then has one place."""
        self.view_copies: dict[ir.Buffer, tuple[ir.Buffer, Hashable]] = {}
        """Copies that stand in for views, each with its source as it then was."""
        self.components: dict[ir.Buffer, tuple[str, ir.Access]] = {}
        """Those of them that are the "real" or "imag" part of these elements, and can be written through."""
        self.compactions: dict[Hashable, tuple[ir.Statement, Masked]] = {}
        """For each mask: the statement that finds the rows that it chooses, and those rows."""
        self.borrowing: set[ir.Buffer] = set()
        """New arrays that NumPy makes as views of others, so that they do not own their memory."""
        self.oversized: dict[ir.Buffer, tuple[tuple[Span, ir.Shape], bool]] = {}
        """New arrays whose unused pages cost NumPy nothing, each with its site and whether it is cleared."""
        self.marks: dict[Location, ir.Var] = {}
        """For `binding_order`: the mark of each name that is written to a dict."""
        self.existing: set[Location] = set()
        """The locations that are known to have held a value before the region."""
        self.channels: dict[int, OpenChannel] = {}
        """By the identity of their owners."""
        self.is_unrolling = False
        """Whether a loop or a comprehension around the current statement is being unrolled."""
        self.tables: set[ir.Buffer] = set()
        """The buffers of which the host has read an element. See `tables.py`."""
        self.formulas: dict[ir.Buffer, ir.Expr] = {}
        """What each small array was first filled with."""
        self.stores: Counter[ir.Buffer] = Counter()
        """How many statements so far store to each buffer."""
        self._coefficients: dict[Hashable, HostValue] = {}

    @property
    def takes_loops(self) -> bool:
        return bool(self.loops) or self.has_no_host

    def products(self) -> Products:
        """To ask is to make the capture hold for that kind of target alone."""
        self.env.facts.depends_on_target = True
        return self.mode.products

    @contextlib.contextmanager
    def on(self, path: Path) -> Iterator[Path]:
        previous, self.path = self.path, path
        try:
            yield path
        finally:
            self.path = previous

    @contextlib.contextmanager
    def going_through_items(self, to_come: Sequence[Value] | None = None) -> Iterator[None]:
        """Items are taken before a loop is unrolled, so it must replace none, or none that is `to_come`."""
        before = dict(self.path.bindings)
        yield
        for location, value in self.path.bindings.items():
            if location.owner in self.listed and before.get(location) is not value:
                old = before.get(location) or self.env.read(location)
                is_passed = to_come is not None and not (
                    old and any(is_within(old, item) for item in to_come)
                )
                if not is_passed or isinstance(old, Unknown):
                    raise Decline("a list or dict changes while a loop goes through it")

    @contextlib.contextmanager
    def unrolling(self) -> Iterator[None]:
        previous, self.is_unrolling = self.is_unrolling, True
        try:
            yield
        finally:
            self.is_unrolling = previous

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Keep what is emitted and bound meanwhile only if nothing declines."""
        with self.on(self.path.fork()) as fork:
            yield
        self.follow(fork)

    def follow(self, fork: Path) -> None:
        """Go on from the end of a fork of the current path."""
        self.path.block += fork.block
        self.path.bindings, self.path.retired = fork.bindings, fork.retired

    def emit(self, statement: ir.Statement) -> None:
        self.env.facts.spend()
        self.path.block.append(statement)

    @contextlib.contextmanager
    def nest(self, shape: Sequence[int]) -> Iterator[tuple[ir.Index, ...]]:
        """Put what is emitted meanwhile in loops over a box, in C order. Gives their counters."""
        counters = [ir.Var("row", ir.INT) for _ in shape]
        start = len(self.path.block)
        yield tuple(map(ir.Index.of, counters))
        for counter, length in zip(reversed(counters), reversed(shape), strict=True):
            stop = self.parameter(self.guards.constant(np.int64(length), literal=False), ir.INT, "size")
            body = tuple(self.path.block[start:])
            loop = ir.Loop(
                counter, ir.Const(0, ir.INT), stop, 1, (), body, None, self.span, length, range(length)
            )
            self.path.block[start:] = [replace(loop, is_one_call=True)]

    def let(self, value: ir.Expr, name: str = UNNAMED) -> ir.Var:
        variable = ir.Var(name, value.dtype)
        self.emit(ir.Let(variable, value, (self.span,)))
        return variable

    def reduce(self, op: str, value: ir.Expr, shape: ir.Shape, name: str) -> ir.Var:
        """Combine `value` over a whole box with the ufunc `op`."""
        variable = ir.Var(name, value.dtype)
        self.emit(ir.Reduce(variable, op, value, shape, (self.span,)))
        return variable

    def neutral(self, op: str, dtype: np.dtype) -> ir.Expr:
        """What a reduction by the ufunc `op` starts from."""
        return self.scalar(self.guards.constant(ir.neutral(op, dtype)), dtype)

    def check(self, condition: ir.Expr, reason: str) -> None:
        """Leave to Python any iteration on which `condition` fails."""
        self.emit(ir.Check(condition, reason, self.span))

    def parameter(self, known: HostValue, dtype: np.dtype, name: str) -> ir.Var:
        return self.parameters.setdefault(known.entry, ir.Var(name, dtype))

    def coefficient(self, site: Hashable, number: float) -> HostValue:
        """A float in the source. It is passed as an argument, so that editing it compiles nothing."""
        if site not in self._coefficients:
            self._coefficients[site] = self.guards.constant(number, literal=False)
        return self._coefficients[site]

    def scalar(self, known: HostValue, dtype: np.dtype) -> ir.Expr:
        """A host scalar converted as NumPy would. Only round literals are written into the code."""
        converted = self.guards.apply(dtype.type, known)
        number = converted.value.item()
        if known.literal and _is_round(number):
            return ir.Const(number, dtype)
        return self.parameter(converted, dtype, self.env.labels.get(known.entry, "c"))

    def read(self, location: Location) -> Value | None:
        value = self.path.bindings.get(location)
        for head in self.loops:
            if head.bindings.get(location) is value:
                head.read.add(location)
        if isinstance(value, Unknown):
            key = location, value.join
            if key in self.env.facts.wanted and key not in self.env.guessed:
                raise Decline(f"the type or shape of {location.key} depends on the path taken")
            self.env.facts.wanted.add(key)
            if key not in self.guesses:
                raise Restart
            self.env.guessed.add(key)
            return self.guesses[key]
        if value is None and (value := self.env.read(location)) is not None:
            self.existing.add(location)
        return value

    def write(self, location: Location, value: Value) -> None:
        if location.holder and isinstance(location.holder.value, dict) and not self.has_no_host:
            self.path.block.append(mark_of(self.marks.setdefault(location, ir.Var("set_at", ir.INT))))
        self.path.bindings[location] = value

    def access(self, array: Array, writing: bool = False) -> ir.Access:
        if array.buffer in self.path.retired and self.has_no_host and not writing:
            return ir.Access(self._frozen(array.buffer), array.access.indices)
        if array.buffer in self.path.retired:
            raise Decline(f"which arrays share memory with {array.buffer.label} depends on the path taken")
        if array.buffer in self.view_copies:
            source, stamp = self.view_copies[array.buffer]
            if stamp != self.stamp(source) or source in self.path.retired:
                raise Decline(f"{source.label} changes while a reshaped or partial view of it is in use")
        return array.access

    def _frozen(self, buffer: ir.Buffer) -> ir.Buffer:
        """A copy of memory that may go by another name too. No pass looks through an `Alias`."""
        copy, axes = self.allocate(buffer.shape, buffer.dtype), ir.identity(len(buffer.shape))
        self.assign(copy, ir.Access(buffer, axes))
        frozen = ir.Buffer(buffer.name, *copy.buffer.layout)
        self.emit(ir.Alias(frozen, copy.buffer))
        return frozen

    def stamp(self, buffer: ir.Buffer) -> Hashable:
        """The same at two points only if the buffer cannot change between them."""
        return self.stores[buffer], self.loops[-1] if self.loops else None

    def keep_views_past(self, loop: Head) -> None:
        """A view copy that is up to date at the end of an iteration is so after the loop."""
        for copy, (source, stamp) in self.view_copies.items():
            if stamp == (self.stores[source], loop):
                self.view_copies[copy] = source, self.stamp(source)

    def allocate(self, shape: ir.Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Array:
        if len(shape) > MAX_NDIM or math.prod(shape) >= 2**48:
            raise Decline("the array is too large")
        strides = ir.dense_strides(shape, range(len(shape)) if order is None else order)
        buffer = ir.Buffer(UNNAMED, supported(dtype), shape, strides)
        # Fusion would hide a temporary that NumPy fails at, and then compute every element of it.
        is_numpys = not (self.env.on_device or self.env.sharded or self.has_no_host)
        is_in_doubt = is_numpys and buffer.nbytes > _SURE_BYTES
        if is_in_doubt and not self.guards.assume(_can_allocate, self.guards.constant(buffer.nbytes, False)):
            raise WouldRaise("MemoryError")
        self.emit(ir.Allocate(buffer))
        return whole(buffer)

    def assign(self, target: Array, value: ir.Expr) -> None:
        if target.buffer in self.env.self_overlapping:
            raise Decline(f"elements of {target.buffer.label} overlap each other in memory")
        if target.buffer in self.view_copies and target.buffer not in self.components:
            raise Decline("writing through a reshaped or partial view has no compiled form")
        access = self.access(target, writing=True)
        if 0 not in target.shape and value != access:
            self.stores[target.buffer] += 1
            self.emit(store := ir.Assign(access, ir.cast(value, target.dtype), target.shape, (self.span,)))
            is_small = target.buffer.size <= MAX_TABLE
            if is_small and store.covers_target and self.path.block[-2:-1] == [ir.Allocate(target.buffer)]:
                self.formulas[target.buffer] = store.value
            if target.buffer in self.components:
                self._write_through(target)

    def _write_through(self, part: Array) -> None:
        """Store in a complex array what has just been stored in the copy of its real or imaginary part."""
        name, source = self.components[part.buffer]
        element = source.substitute(part.access.indices)
        parts = tuple(
            part.access if each == name else ir.Op(each, (element,), part.dtype) for each in ("real", "imag")
        )
        self.assign(Array(element, part.shape), ir.Op("complex", parts, source.dtype))
        self.view_copies[part.buffer] = source.buffer, self.stamp(source.buffer)


def whole(buffer: ir.Buffer, writeable: bool = True) -> Array:
    return Array(ir.Access(buffer, ir.identity(len(buffer.shape))), buffer.shape, writeable)


def _can_allocate(size: int) -> bool:
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        return False
    return True


def _is_round(number: complex) -> bool:
    """Small integers and powers of two, which LLVM can do something with."""
    if isinstance(number, int):
        return abs(number) < 2**31
    if not isinstance(number, float):
        return False
    if number == 0:
        return math.copysign(1, number) > 0
    return abs(number) <= 64 and (number.is_integer() or abs(math.frexp(number)[0]) == 0.5)
