"""What a `Call` calls: a library function that has no effects, and whose result has a known shape.

Every target can run a routine, by calling its `function` on the host. One that has a `meaning` can also be
given to the target's own library.
"""

import enum
import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stencil_nb.compile.ir.contraction import Contraction


class Domain(enum.Enum):
    """What the last axis of a Fourier transform takes and gives. The others are always complex."""

    COMPLEX = enum.auto()
    FROM_REAL = enum.auto()
    TO_REAL = enum.auto()


@dataclass(frozen=True)
class Transform:
    """A discrete Fourier transform, as `np.fft.fftn` and its relatives define it."""

    domain: Domain
    is_inverse: bool
    axes: tuple[int, ...]
    lengths: tuple[int, ...]
    """The points along each of the axes. The argument is cut or padded to suit."""
    norm: str
    is_numpys: bool

    def shape_from(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The result's, given the argument's."""
        lengths = dict(zip(self.axes, self.lengths, strict=True))
        if self.domain is Domain.FROM_REAL:
            lengths[self.axes[-1]] = self.lengths[-1] // 2 + 1
        return tuple(lengths.get(axis, length) for axis, length in enumerate(shape))


@dataclass(frozen=True)
class Solve:
    """`np.linalg.solve` of the two arrays among the arguments."""


class Matrices(NamedTuple):
    """How to see an array as a stack of matrices, with no copy."""

    order: tuple[int, ...]
    """Its axes as they lie in memory."""
    shape: tuple[int, ...]
    is_transposed: bool

    def of(self, array: Any) -> Any:
        stack = array.transpose(self.order).reshape(self.shape)
        return stack.swapaxes(-1, -2) if self.is_transposed else stack


@dataclass(frozen=True)
class Product:
    """`np.matmul` of two arguments."""

    left: Matrices
    right: Matrices
    result: Matrices

    def bound(self, xp: Any, left: Any, right: Any, out: Any) -> Callable[[], object]:
        """The call, in NumPy or CuPy."""
        return functools.partial(xp.matmul, self.left.of(left), self.right.of(right), out=self.result.of(out))


@dataclass(frozen=True)
class SparseProduct:
    """The first argument is a sparse matrix that ranks can hold by rows, and the second is an array."""

    shares: tuple[int, ...]
    """From 0 to the number of rows: those that divide the matrix into parts of equal work."""
    is_distributed: bool
    """Whether a script has built the matrix in parts, so that its products are distributed arrays."""


@dataclass(frozen=True)
class Transposition:
    """A copy of `np.transpose(argument, order)`, which ranks make together."""

    order: tuple[int, ...]


@dataclass(frozen=True)
class Collective:
    """On a rank: the first argument is a function of the result and the other arguments.

    It fills the rank's block of the result, and sends and receives for itself. See `backends/mpi/algebra/`.
    """


@dataclass(frozen=True, eq=False)
class Routine:
    name: str
    function: Callable[..., Any]
    """It takes a `Call`'s arguments, changes none, and returns the result. It keeps no user's array."""
    work: int
    """About how long it takes, in additions. Twenty of those take a nanosecond."""
    meaning: Transform | Solve | Product | Contraction | SparseProduct | Transposition | Collective | None = (
        None
    )
    """A `Product` or a `Contraction` also says how `function` is given its arguments."""
    spared: int = 0
    """The work that the user's own call would do besides, as in a wrapper or a factorisation."""


class _OnThisThread:
    """Stands for the pattern in a warnings filter, and matches any message of the thread that made it."""

    pattern = ""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread


def call_strictly(function: Any, *args: Any, **keywords: Any) -> Any:
    """A warning raises. `warnings.catch_warnings` would affect other threads, and repeat past warnings."""
    filters: Any = warnings.filters
    strict = "error", _OnThisThread(), Warning, None, 0
    try:
        filters.insert(0, strict)
        return function(*args, **keywords)
    finally:
        if strict in filters:
            filters.remove(strict)
