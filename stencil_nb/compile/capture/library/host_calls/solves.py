"""Linear solves, and other functions of matrices. Each length of the result is one of the arguments'."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.capture.library import shapes
from stencil_nb.compile.capture.library.host_calls import lapack
from stencil_nb.compile.capture.library.host_calls.emit import Invocation, emit_call, miniature, sample_of
from stencil_nb.compile.capture.objects import containers, static_arguments, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, Value, is_a
from stencil_nb.compile.errors import UnsupportedArgument, WouldRaise
from stencil_nb.compile.ir.routines import Routine, Solve

_ARRAYS = ("a", "A", "ab", "b")
"""The parameters that take an array, which may be written as a list."""
_PAIRS = ("lu_and_piv", "c_and_lower", "cb_and_lower")
_LONGEST_KEPT = 3
_WRAPPER_WORK, _WORK_PER_ENTRY, _WORK_PER_BAND_ENTRY = 100_000, 10, 60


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
    bound: lapack.Solver = partial(_with_arrays, function, args, keywords)
    sample = sample_of(bound, *small)
    if not isinstance(sample, np.ndarray | np.generic):
        raise UnsupportedArgument("options that make it return several things")
    true_lengths = {short: length for length, short in shrunk.items()}
    shape = tuple(true_lengths.get(length, length) for length in sample.shape)

    entries, side = math.prod(matrix.shape), matrix.shape[-2]
    columns = max(math.prod(shape) * side // entries, 1) if not is_banded else math.prod(shape[1:])
    work = entries * (_WORK_PER_BAND_ENTRY if is_banded else _WORK_PER_ENTRY) * math.ceil(math.sqrt(columns))
    work += _WRAPPER_WORK + entries * side // 2 * factorises
    bound = lapack.with_short_cut(name, bound, templates, small)
    routine = Routine(name, bound, work, meaning=Solve() if name == "np.linalg.solve" else None)
    result = emit_call(b, routine, arrays, shape, np.asarray(sample), may_fail=True)
    return ufuncs.native(b, result.access) if isinstance(sample, np.generic) else result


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
