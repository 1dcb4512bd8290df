"""The whole intermediate representation (IR): every kind of node is declared here.

A `Program` is a tree of statements over buffers and scalar variables. An array statement ranges over a box of
indices, whose axes are `Axis(0)`, `Axis(1)` and so on. It has NumPy's meaning: all reads come before all
writes. For an array `u` of ten elements:

    u[1:] = 2 * u[:-1]      ->      over [9]: u[i0 + 1] = (2.0 * u[i0])

Two different buffers never overlap, so dependence is a matter of indices. No node can raise. An operation
that could is preceded by a `Check`, which hands the iteration back to Python.

The set of nodes is closed. No node is a subclass of another, and each `match` over them ends in
`assert_never`. `verify.py` has the other rules.

To add a statement, declare it here and put it into `Statement`, and into any narrower union that fits. mypy
then lists each `match` that lacks it. It cannot see a test by `isinstance`, so read these too: all of
`walk.py`, `hazards.py` if the statement computes, and `tests/support/reference_backend.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.errors import Span
from stencil_nb.compile.float_errors import FloatError
from stencil_nb.compile.ir.routines import Routine

BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)

Shape = tuple[int, ...]
UNNAMED = "tmp"


@dataclass(eq=False)
class Var:
    """A scalar. It is set by one statement, or once on each path into a join."""

    name: str
    dtype: np.dtype


@dataclass(eq=False)
class Buffer:
    """A name for strided memory. `Alias` and `Carry` may move it between memories of one layout."""

    name: str
    dtype: np.dtype
    shape: Shape
    strides: Shape
    """In elements."""
    stands_for: str = field(default="", kw_only=True)
    """Where `name` is our own: the name of the array whose values it holds, or `UNNAMED`."""
    front: Buffer | None = field(default=None, kw_only=True)
    """On a back buffer, which has memory from the start: the buffer that it takes turns with."""
    is_tape: bool = field(default=False, kw_only=True)
    """An input that is the host's own, for logs or random draws. See `capture/state/channels.py`."""
    chains: tuple[Buffer, Buffer] | None = field(default=None, kw_only=True)
    """CPU, on a table of planes: the first element that names each plane, and each element's next, or -1."""

    @property
    def users_name(self) -> str:
        return self.stands_for or self.name

    @property
    def label(self) -> str:
        """What to call it in a message."""
        return "a temporary" if self.users_name == UNNAMED else self.users_name

    @property
    def layout(self) -> tuple[np.dtype, Shape, Shape]:
        return self.dtype, self.shape, self.strides

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def packed_strides(self) -> Shape:
        """Those of a copy without gaps, whose axes lie in the same order."""
        return dense_strides(self.shape, memory_order(self))

    @property
    def is_packed(self) -> bool:
        steps = zip(self.shape, self.strides, self.packed_strides, strict=True)
        return all(length == 1 or stride == packed for length, stride, packed in steps)


Symbol = Var | Buffer


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides, in elements, of a fresh array whose axes lie in `order`, the outermost first."""
    return _dense_strides(shape, tuple(order))


@lru_cache(maxsize=1024)
def _dense_strides(shape: Shape, order: tuple[int, ...]) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def dense_buffer(name: str, dtype: np.dtype, shape: Shape, stands_for: str = "") -> Buffer:
    """A new buffer in C order."""
    return Buffer(name, dtype, shape, dense_strides(shape, range(len(shape))), stands_for=stands_for)


def memory_order(buffer: Buffer) -> list[int]:
    """A buffer's axes, the outermost first. A device holds it so, and transfers transpose nothing."""
    return list(_memory_order(buffer.shape, buffer.strides))


@lru_cache(maxsize=1024)
def _memory_order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    moving = [axis for axis, length in enumerate(shape) if length > 1 and strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ordered) if axis in moving else axis for axis in range(len(shape)))


class Axis(NamedTuple):
    number: int


class Wrap(NamedTuple):
    """`index` modulo `period`, never negative."""

    index: Index  # type: ignore[assignment]
    period: int


@dataclass(frozen=True)
class Lookup:
    """An index that is stored in an array. It counts from the end if negative, and is 0 if out of range."""

    source: Access
    period: int


class Index(NamedTuple):
    """`offset` plus the sum of atom times coefficient.

    Indices and accesses are the most numerous nodes. They are tuples, which Python hashes and compares far
    faster than instances of a dataclass. A program has few distinct indices, so caches serve them well.
    """

    offset: int = 0
    terms: tuple[tuple[Atom, int], ...] = ()

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index(0, ((atom, 1),))

    def __add__(self, other: Index | int) -> Index:  # type: ignore[override]
        if isinstance(other, int):
            return Index(self.offset + other, self.terms)
        if not (self.terms and other.terms):
            return Index(self.offset + other.offset, self.terms or other.terms)
        terms = dict(self.terms)
        for atom, coefficient in other.terms:
            terms[atom] = terms.get(atom, 0) + coefficient
        return Index(self.offset + other.offset, tuple(term for term in terms.items() if term[1]))

    def __mul__(self, factor: int) -> Index:  # type: ignore[override]
        if factor == 1:
            return self
        return Index(self.offset * factor, tuple((atom, c * factor) for atom, c in self.terms if factor))

    def __sub__(self, other: Index) -> Index:
        return self + other * -1

    def substitute(self, axes: tuple[Index, ...]) -> Index:
        """Put `axes[k]` in the place of `Axis(k)`."""
        if len(self.terms) == 1 and isinstance(axis := self.terms[0][0], Axis):
            return axes[axis.number] * self.terms[0][1] + self.offset
        return self.map(lambda atom: axes[atom.number] if isinstance(atom, Axis) else Index.of(atom))

    def map(self, replace: Callable[[Axis | Var], Index]) -> Index:
        total = Index(self.offset)
        for atom, coefficient in self.terms:
            if isinstance(atom, Wrap):
                inner = atom.index.map(replace)
                part = (
                    Index.of(Wrap(inner, atom.period)) if inner.terms else Index(inner.offset % atom.period)
                )
            elif isinstance(atom, Lookup):
                part = Index.of(Lookup(atom.source.map(replace), atom.period))
            else:
                part = replace(atom)
            total += part * coefficient
        return total

    def slope(self, axis: int) -> int:
        """How much it grows with each step along an axis, between the points where it wraps."""
        total = 0
        for atom, coefficient in self.terms:
            if isinstance(atom, Axis):
                total += coefficient * (atom.number == axis)
            elif isinstance(atom, Wrap):
                total += coefficient * atom.index.slope(axis)
        return total

    def atoms(self) -> list[Atom]:
        """Every atom, those inside another before it."""
        found: list[Atom] = []
        for atom, _ in self.terms:
            if isinstance(atom, Wrap):
                found += atom.index.atoms()
            elif isinstance(atom, Lookup):
                found += atom.source.atoms()
            found.append(atom)
        return found


Atom = Axis | Var | Wrap | Lookup


@cache
def identity(ndim: int) -> tuple[Index, ...]:
    return tuple(Index.of(Axis(number)) for number in range(ndim))


@dataclass(frozen=True)
class Const:
    value: bool | int | float
    dtype: np.dtype


class Access(NamedTuple):
    """An element of a buffer: one index for each of its axes."""

    buffer: Buffer
    indices: tuple[Index, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    def substitute(self, axes: tuple[Index, ...]) -> Access:
        return Access(self.buffer, _substituted(self.indices, axes))

    def map(self, replace: Callable[[Axis | Var], Index]) -> Access:
        return Access(self.buffer, tuple(index.map(replace) for index in self.indices))

    def atoms(self) -> Sequence[Atom]:
        return _atoms(self.indices)

    def stride(self, axis: int) -> int:
        """The elements of memory from one index to the next along an axis of the box."""
        return _stride(self.indices, self.buffer.strides, axis)

    @property
    def is_indirect(self) -> bool:
        return Lookup in map(type, _atoms(self.indices))


@lru_cache(maxsize=4096)
def _substituted(indices: tuple[Index, ...], axes: tuple[Index, ...]) -> tuple[Index, ...]:
    return tuple([index.substitute(axes) for index in indices])


@lru_cache(maxsize=4096)
def _atoms(indices: tuple[Index, ...]) -> tuple[Atom, ...]:
    return tuple([atom for index in indices for atom in index.atoms()])


@lru_cache(maxsize=4096)
def _stride(indices: tuple[Index, ...], strides: Shape, axis: int) -> int:
    return sum(index.slope(axis) * stride for index, stride in zip(indices, strides, strict=True))


@dataclass(frozen=True)
class Position:
    """An index as a number."""

    index: Index

    @property
    def dtype(self) -> np.dtype:
        return INT

    def substitute(self, axes: tuple[Index, ...]) -> Position:
        return Position(self.index.substitute(axes))

    def atoms(self) -> Sequence[Atom]:
        return self.index.atoms()


@dataclass(frozen=True)
class Op:
    """A NumPy ufunc by name, `where`, `cast`, `real`, `imag` or `complex`.

    The arguments already have the types of its loop.
    """

    name: str
    args: tuple[Expr, ...]
    dtype: np.dtype
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.name, self.args, self.dtype)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Its hash holds addresses, which mean nothing in another process."""
        return Op, (self.name, self.args, self.dtype)


Expr = Const | Var | Access | Position | Op


def neutral(op: str, dtype: np.dtype) -> int | float:
    """What a reduction by this ufunc starts from."""
    if op not in ("maximum", "minimum") or dtype == BOOL:
        return int(op in ("multiply", "bitwise_and", "minimum"))
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if op == "maximum" else high


def cast(value: Expr, dtype: np.dtype) -> Expr:
    return value if value.dtype == dtype else Op("cast", (value,), dtype)


@dataclass(frozen=True)
class Allocate:
    """Give a buffer fresh memory, whose contents are undefined."""

    buffer: Buffer


@dataclass(frozen=True)
class _StoreFields:
    target: Access
    value: Expr
    shape: Shape
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class Assign(_StoreFields):
    """Store `value` over the box. If an indirect target names an element twice, the last in C order wins."""

    final_only: bool = False
    """Only the user reads the target, so only the iteration after which they can look has to store it."""
    only: tuple[Expr, ...] = ()
    """A hint, which the passes use up: elements for which one of these is false may be left out."""

    @property
    def covers_target(self) -> bool:
        return self.shape == self.target.buffer.shape and self.target.indices == identity(len(self.shape))


@dataclass(frozen=True)
class _ReductionFields:
    result: Var | Access
    op: str
    value: Expr
    shape: Shape
    spans: tuple[Span, ...]
    kept: int = 0


@dataclass(frozen=True)
class Reduce(_ReductionFields):
    """Combine `value` with the ufunc `op` over the box, or over all but its first `kept` axes."""

    only: tuple[Expr, ...] = ()
    """As in `Assign`."""
    by_planes: bool = field(default=False, kw_only=True)
    """CPU: it is the first half of a reduction to a scalar, and no kernel reads what it gives for each plane.

    A sum of floats gives a complex number: the sum so far, and its rounding error. If no axis is kept, each
    thread goes on from what its `result` holds.
    """


@dataclass(frozen=True)
class Let:
    """Set a scalar."""

    variable: Var
    value: Expr
    spans: tuple[Span, ...] = ()


@dataclass(frozen=True)
class Call:
    """Fill `result`, which has just been allocated, by a library function.

    It names no elements, but reads and writes whole buffers. As captured, those have no gaps.
    """

    result: Buffer
    routine: Routine
    arguments: tuple[Symbol, ...]
    """A scalar among them is the `id` of a Python object, such as a factorised matrix."""
    succeeded: Var | None
    """Where the data can make the function raise or warn: whether it did neither. A `Check` follows."""
    spans: tuple[Span, ...]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.result, *(argument for argument in self.arguments if isinstance(argument, Buffer))


@dataclass(frozen=True)
class Alias:
    """Make `buffer` name the memory of `source`."""

    buffer: Buffer
    source: Buffer


@dataclass(frozen=True)
class Check:
    """Where `condition` is false, the iteration is given up, or never begun, and Python runs it."""

    condition: Expr
    reason: str
    span: Span
    warns_of: FloatError | None = None
    """If given, a failure is only counted, for NumPy's warning: see `passes/instrument/error_signs.py`."""


@dataclass(frozen=True)
class If:
    """Run one of two blocks. The condition is a scalar."""

    condition: Expr
    then: Block
    otherwise: Block
    span: Span
    is_short_cut: bool = False
    """`then` only saves work: `otherwise` is right whatever the condition."""
    is_prologue: bool = field(default=False, kw_only=True)
    """CPU: only a loop's first iteration takes it, and what it sets lasts for the others."""


@dataclass(frozen=True)
class Owned:
    """No message ever changes this box of a buffer."""

    buffer: Buffer
    box: tuple[range, ...]


@dataclass(frozen=True)
class Carry:
    """`symbol` is `initial` on a loop's first iteration, and then what `following` was on the iteration
    before.
    """

    symbol: Symbol
    initial: Symbol
    following: Symbol


@dataclass(frozen=True)
class _LoopFields:
    counter: Var
    start: Expr
    stop: Expr | None
    step: int
    carries: tuple[Carry, ...]
    body: Block
    proceed: Var | None
    span: Span
    expected_iterations: int = 10
    """For estimates only."""
    extent: range | None = None
    """The counter's values, where it is an index and they are fixed."""
    refresh: Communicate | None = None
    """It runs at the top of an iteration when the last has worn off. An outermost loop starts fresh."""


@dataclass(frozen=True)
class Loop(_LoopFields):
    """One iteration or more. Another follows while `counter + step` is short of `stop` and `proceed` holds.

    The counter and the carries advance together. `proceed` is the `while` test for the next iteration, so a
    host that takes the loop over must not make that test again. Afterwards, every symbol has the value that
    it had at the end of the last iteration.
    """

    is_one_call: bool = False
    """It is no loop of the user's, but the inside of a NumPy function."""
    is_vectorised: bool = False
    """CPU: the body is one store or one step of a reduction, and the iterations may run in any grouping."""
    stays_behind: str = ""
    """CPU: why it does not run ahead of its reductions, where that was tried."""


class TargetSpecific:
    """Marks the statements below. Only some targets' passes make one, and other code raises `Unexpected`."""


class Unexpected(TypeError):
    def __init__(self, statement: TargetSpecific | Check | Reduce | Call) -> None:
        super().__init__(f"a {type(statement).__name__} statement has reached code that cannot handle it")


@dataclass(frozen=True)
class Swap(TargetSpecific):
    """Double buffering: `buffer` and its back buffer exchange memories."""

    buffer: Buffer
    back: Buffer


@dataclass(frozen=True)
class RunAhead:
    """What a loop needs to run ahead of its reductions. See `schedule/cpu/run_ahead/`."""

    slot: Var
    """It counts the iterations since the last review, up to `most_trips`."""
    thread: Var
    """The number of the thread that runs a kernel."""
    most_trips: int
    review: Block
    """The scalars and logs of one iteration. Each `Reduce` in it combines the results of planes."""
    stands: Var
    """The review sets it to whether the loop goes on."""
    storage: tuple[Buffer, ...]
    """The planes' results, and the copies to go back to."""
    first: int
    """The plain iterations that have to come before."""
    prologue: Block
    """What the loop does on the first iteration of each call, which is therefore a plain one."""
    tests: tuple[tuple[Var, Var], ...]
    """The two sides of each comparison that helps to end the loop."""
    is_foreseeable: bool
    """Those comparisons decide alone."""
    save: Block = ()
    restore: Block = ()


@dataclass(frozen=True)
class UnrolledLoop(_LoopFields, TargetSpecific):
    """CPU: zero iterations or more, each worth `factor` of the enclosing loop's, whose counter it shares."""

    factor: int = field(default=2, kw_only=True)
    ahead: RunAhead | None = field(default=None, kw_only=True)
    between: tuple[Buffer, ...] = ()
    """The fields between the two halves. Unrolling gains nothing unless their storage is folded."""


@dataclass(frozen=True)
class AtomicMax(_StoreFields, TargetSpecific):
    """GPU: each element of the target becomes the greatest of itself and all the values offered to it."""


@dataclass(frozen=True)
class AssignIf(_StoreFields, TargetSpecific):
    """GPU: store `value` only where `condition` holds."""

    condition: Expr


@dataclass(frozen=True)
class Refresh(TargetSpecific):
    """JAX: `buffer` takes the value of `source`, if that is a newer state of the same memory.

    Either name may still be unset, as in a loop's first iteration. Nothing then happens.
    """

    buffer: Buffer
    source: Buffer


@dataclass(frozen=True)
class Fetch(_StoreFields, TargetSpecific):
    """Ranks: each rank stores `value` where it owns the elements that are loaded, and elsewhere zero."""


@dataclass(frozen=True)
class PartialReduce(_ReductionFields, TargetSpecific):
    """Ranks: each rank reduces the part of the box in which it owns `guide`."""

    guide: Access = field(kw_only=True)
    stretches: tuple[tuple[int, tuple[range, ...]], ...] = field(kw_only=True)
    """The reduced axes that ranks divide, with their parts. The result's first axis counts their boxes."""


@dataclass(frozen=True, eq=False)
class AllReduce(TargetSpecific):
    """Ranks: every rank gets the bitwise or of what all ranks have in each buffer."""

    buffers: tuple[Buffer, ...]
    spans: tuple[Span, ...]


@dataclass(frozen=True, eq=False)
class Communicate(TargetSpecific):
    """In one rank's own program: send boxes of these buffers to other ranks, and receive others."""

    buffers: tuple[Buffer, ...]
    spans: tuple[Span, ...]
    iterations: int = 1
    """As a loop's `refresh`: how many iterations the halos last for."""
    completes: Communicate | None = None
    """GPU: this one only waits, for an earlier one, which then only starts its messages."""


Store = Assign | AtomicMax | AssignIf | Fetch
ArrayStatement = Store | Reduce | PartialReduce
AnyLoop = Loop | UnrolledLoop
Statement = (
    Allocate
    | ArrayStatement
    | Let
    | Call
    | Alias
    | Check
    | If
    | AnyLoop
    | Swap
    | Refresh
    | AllReduce
    | Communicate
)
Block = tuple[Statement, ...]


@dataclass(frozen=True)
class Program:
    """A block that runs once or, if `resumable`, a single loop that can stop and resume between
    iterations.
    """

    inputs: tuple[Symbol, ...]
    body: Block
    outputs: tuple[Symbol, ...]
    """What the caller reads afterwards. Scalars among them start at zero."""
    resumable: bool = False
    has_final_iteration: bool = False
    """The host says beforehand after which iterations it will read the outputs.

    The others need not store them.
    """
    keeps_unused_work: bool = field(default=False, kw_only=True)
    """Floating-point errors raise, so no pass may drop an operation, even one whose result is overwritten."""
    on_device: bool = False
    """Its arrays are CuPy's."""
    shared: frozenset[Buffer] = frozenset()
    """The inputs that several arrays look at. Such a buffer may reach past the memory that exists."""
    sharded: Mapping[Buffer, Any] = field(default_factory=dict, compare=False)
    """The inputs that are distributed arrays, each with its `Distribution` in memory order."""
    view_copies: frozenset[Buffer] = field(default=frozenset(), compare=False, kw_only=True)
    """The copies that stand in for views, and so are no work of the source's."""
    temporary_bytes: int = field(default=0, compare=False, kw_only=True)
    """The most that NumPy would hold at once in arrays which the user never sees."""
    inspector: Program | None = field(default=None, compare=False, kw_only=True)
    """The loop without its data, which runs ahead to find the iteration at which a hoisted check fails."""
    tallies: Mapping[FloatError, Var] = field(default_factory=dict, compare=False, kw_only=True)
    """The outputs that count the integer errors that NumPy warns of."""
    spilled: Mapping[Var, Access] = field(default_factory=dict, compare=False, kw_only=True)
    """The scalar outputs that are kept in memory, each with the element to read it from at the end."""
    owned: tuple[Owned, ...] = ()
    """In one rank's program: for each buffer that has halos, the box that is not part of them."""

    @property
    def loop(self) -> Loop | None:
        match self.body:
            case (Loop() as loop,) if self.resumable:
                return loop
        return None
