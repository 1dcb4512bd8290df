"""Linear solves, and other functions of matrices. Each length of the result is one of the arguments'."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.capture.library import shapes
from stencil_nb.compile.capture.library.host_calls import factorise_once, lapack
from stencil_nb.compile.capture.library.host_calls.emit import Invocation, emit_call, miniature, sample_of
from stencil_nb.compile.capture.library.sparse import matrices
from stencil_nb.compile.capture.objects import containers, static_arguments, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Value, as_array, is_a
from stencil_nb.compile.errors import Decline, UnsupportedArgument, WouldRaise
from stencil_nb.compile.ir.routines import Routine, Solve

_ARRAYS = ("a", "A", "ab", "b")
"""The parameters that take an array, which may be written as a list."""
_PAIRS = ("lu_and_piv", "c_and_lower", "cb_and_lower")
_LONGEST_KEPT, _WORTH_A_MEMO = 3, 40
_WRAPPER_WORK, _SCIPYS_WRAPPER_WORK = 100_000, 400_000
_WORK_PER_ENTRY, _WORK_PER_BAND_ENTRY, _FACTORISING_PER_ENTRY = 10, 60, 2000


class _Slot(NamedTuple):
    """In the place of an array."""

    number: int


class _Pair(NamedTuple):
    parts: list[Any]


def _filled(template: Any, arrays: tuple[np.ndarray, ...]) -> Any:
    if type(template) is _Slot:
        return arrays[template.number]
    return tuple([_filled(part, arrays) for part in template.parts]) if type(template) is _Pair else template


def _with_arrays(
    function: Callable[..., Any], args: list[Any], keywords: dict[str, Any], *arrays: np.ndarray
) -> Any:
    named = {key: _filled(template, arrays) for key, template in keywords.items()}
    return function(*[_filled(template, arrays) for template in args], **named)


def of_matrices(factorises: bool, b: Builder, invocation: Invocation) -> Value:
    """The first array among the arguments is a matrix, a stack of matrices, or the bands of one."""
    name, function, arguments, positional = invocation
    arrays: list[Array] = []

    def template(key: str, value: Value) -> Any:
        if key in _PAIRS and is_a(value, tuple, list):
            return _Pair([template("", part) for part in containers.elements(b, value)])
        if key not in _ARRAYS and not isinstance(value, Array):
            return static_arguments.fixed(b, value)
        arrays.append(shapes.array_from(b, value))
        return _Slot(len(arrays) - 1)

    templates = {key: template(key, value) for key, value in arguments.items()}
    if any(value for key, value in templates.items() if key.startswith("overwrite")):
        raise UnsupportedArgument("leave to overwrite an argument")
    if not arrays or len(arrays[0].shape) < 2:
        raise UnsupportedArgument("no matrix")
    matrix, is_banded = arrays[0], name.endswith("banded")
    kept = max(_LONGEST_KEPT, matrix.shape[-2] * is_banded)
    long = sorted({length for array in arrays for length in array.shape if length > kept})
    shrunk = {length: kept + rank for rank, length in enumerate(long, 1)}
    small = [miniature(array, [shrunk.get(length, length) for length in array.shape]) for array in arrays]
    shapes.ask(_make_identity, small[0], templates if is_banded else None)
    args, keywords = list(templates.values())[:positional], dict(list(templates.items())[positional:])
    bound = partial(_with_arrays, function, args, keywords)
    sample = sample_of(bound, *small)
    if not isinstance(sample, np.ndarray | np.generic):
        raise UnsupportedArgument("options that make it return several things")
    if sample.ndim > 1 and not is_banded and _order_follows_the_values(bound, small, sample):
        raise Decline(f"the memory order of {name}'s result depends on the matrix, unless assume_a is given")
    true_lengths = {short: length for length, short in shrunk.items()}
    shape = tuple(true_lengths.get(length, length) for length in sample.shape)

    entries, side = math.prod(matrix.shape), matrix.shape[-2]
    columns = max(math.prod(shape) * side // entries, 1) if not is_banded else math.prod(shape[1:])
    work = entries * (_WORK_PER_BAND_ENTRY if is_banded else _WORK_PER_ENTRY) * math.ceil(math.sqrt(columns))
    factorising = entries * side // 2 * (factorises and not is_banded)
    quick = lapack.with_short_cut(name, bound, templates, small)
    spared = _WRAPPER_WORK if name.startswith("np") else _SCIPYS_WRAPPER_WORK
    work, spared = (work + spared, 0) if quick is bound else (work + _WRAPPER_WORK // 2, spared)
    meaning, memos = Solve() if name == "np.linalg.solve" else None, []
    is_plain = len(matrix.shape) == 2 >= len(shape) and matrix.dtype == sample.dtype in (float, complex)
    if meaning and is_plain and side >= _WORTH_A_MEMO and b.loops and not b.has_no_host:
        is_steady = matrix.buffer in b.env.inputs and not b.stores[matrix.buffer]
        quick, memos = partial(factorise_once.dense, quick), [factorise_once.new_memo(b, is_steady)]
        factorising, spared = (0, spared + factorising) if is_steady else (factorising, spared)
    routine = Routine(name, quick, work + factorising, meaning, spared)
    result = emit_call(b, routine, [*arrays, *memos], shape, np.asarray(sample), may_fail=True)
    return ufuncs.native(b, result.access) if isinstance(sample, np.generic) else result


def _order_follows_the_values(function: Callable[..., Any], small: list[np.ndarray], sample: Any) -> bool:
    """SciPy 1.16 divides by a diagonal matrix, as the sample's is, and calls LAPACK for any other."""
    full = np.empty_like(small[0])
    full[...] = 1 + np.eye(*full.shape[-2:])
    return shapes.order_of(sample_of(function, full, *small[1:])) != shapes.order_of(sample)


def _make_identity(matrix: np.ndarray, band_options: dict[str, Any] | None) -> None:
    if band_options is None:
        matrix[...] = np.eye(*matrix.shape[-2:])
    elif "l_and_u" in band_options:
        matrix[..., band_options["l_and_u"][1], :] = 1
    elif "cb_and_lower" in band_options:
        matrix[...] = 1
    else:
        matrix[..., 0 if band_options.get("lower") else -1, :] = 1


def _form_of(solve: Any) -> tuple[int, np.dtype, int]:
    """A factorisation's order, its type, and about how many entries its factors have."""
    factors = solve.__self__
    return factors.shape[0], solve(np.zeros((factors.shape[0], 0), bool)).dtype, 1 << factors.nnz.bit_length()


def _solve_by(solve: Any, rhs: np.ndarray, trans: str) -> Any:
    return solve(rhs, trans)


def with_factors(solve: HostValue, b: Builder, rhs: Value, /, trans: Value | None = None) -> Array:
    """`splu(A).solve`, which is also what `factorized` returns. Another factorisation compiles nothing."""
    array, (side, dtype, entries) = shapes.array_from(b, rhs), b.guards.assume(_form_of, solve)
    how = "N" if trans is None else static_arguments.fixed(b, trans)
    if how not in ("N", "T", "H"):
        raise UnsupportedArgument(f"trans={how!r}")
    if len(array.shape) not in (1, 2) or array.shape[0] != side or not np.can_cast(array.dtype, dtype):
        raise WouldRaise("ValueError")
    work = _WORK_PER_BAND_ENTRY * entries * math.prod(array.shape[1:]) // 2
    routine, sample = (
        Routine("SuperLU.solve", partial(_solve_by, trans=how), work),
        np.zeros((2,) * len(array.shape), dtype, "F"),
    )
    return emit_call(b, routine, [solve, array], array.shape, sample, may_fail=False)


def _sparse_form(matrix: Any) -> tuple[np.dtype, int] | None:
    """None where `spsolve` would warn, or would put the matrix in order."""
    is_ready = matrix.format in ("csr", "csc") and matrix.has_canonical_format
    return (matrix.dtype, 1 << matrix.nnz.bit_length()) if is_ready else None


def sparse_solve(b: Builder, invocation: Invocation) -> Value:
    """`spsolve`, of a matrix that the region does not change."""
    name, function, arguments, _ = invocation
    if arguments.keys() != {"A", "b"}:
        raise UnsupportedArgument("options that have no compiled form")
    matrix, array = matrices.admitted(b, arguments["A"]), shapes.array_from(b, arguments["b"])
    if matrices.is_distributed(matrix) or not matrices.is_steady(b, matrix):
        raise UnsupportedArgument("a matrix that changes, or is distributed")
    if not (form := b.guards.assume(_sparse_form, matrix)) or form[0] not in (float, complex):
        raise UnsupportedArgument("a matrix that is not a sorted CSR or CSC one of double precision")
    if len(array.shape) not in (1, 2) or matrix.value.shape != array.shape[:1] * 2:
        raise WouldRaise("ValueError")
    if array.shape[1:] == (1,):
        array = as_array(shapes.reshape(b, array, b.guards.constant(-1)))
    b.guards.apply(matrices.arrays_of, matrix)  # A device may have newer contents.
    work = _WRAPPER_WORK + _WORK_PER_BAND_ENTRY * form[1] * math.prod(array.shape[1:])
    routine = Routine(
        name, partial(factorise_once.sparse, function), work, spared=_FACTORISING_PER_ENTRY * form[1]
    )
    sample = np.zeros((2,) * len(array.shape), np.result_type(form[0], array.dtype), "F")
    return emit_call(b, routine, [matrix, array, factorise_once.new_memo(b, True)], array.shape, sample, True)
