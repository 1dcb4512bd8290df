"""Operators, ufuncs and other work on single elements. NumPy shows the dtype, on stand-ins."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stencil_nb.lazy.building.inputs import as_node, as_operand, given, numeric
from stencil_nb.lazy.graph import Handle, Kind, Node, Operation, Shape, Type, literal

_OPERATORS: dict[Callable[..., Any], str] = {
    np.add: "+",
    np.subtract: "-",
    np.multiply: "*",
    np.divide: "/",
    np.floor_divide: "//",
    np.remainder: "%",
    np.bitwise_and: "&",
    np.bitwise_or: "|",
    np.bitwise_xor: "^",
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
    np.equal: "==",
    np.not_equal: "!=",
}


def _is_power_of_two(divisor: int) -> bool:
    return divisor.bit_count() == 1


def _is_small(exponent: int) -> bool:
    return abs(exponent) <= 16


_FOLDS: dict[Callable[..., Any], Callable[[int], bool]] = {
    pow: _is_small,
    np.power: _is_small,
    np.divide: _is_power_of_two,
    np.floor_divide: _is_power_of_two,
    np.remainder: _is_power_of_two,
}


def common_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{name}: the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _operands(values: Sequence[Any]) -> tuple[Node, ...]:
    """A Python complex number gets the dtype that it would give way to."""
    nodes = tuple(map(as_operand, values))
    if complex not in map(type, values):
        return nodes
    dtype = np.result_type(
        *(v if type(v) is complex else _stand_in(n.type) for v, n in zip(values, nodes, strict=True))
    )
    return tuple(given(v, dtype) if type(v) is complex else n for v, n in zip(values, nodes, strict=True))


def _stand_in(kind: Type, integer: int | None = None) -> Any:
    return integer if integer is not None else kind.weak(1) if kind.weak else np.ones(1, kind.dtype)


@functools.lru_cache(maxsize=4096)
def _operation(
    function: Callable[..., Any],
    template: str,
    types: tuple[Type, ...],
    integers: tuple[int | None, ...],
    part: int,
) -> Operation:
    shape = common_shape(function.__name__, [kind.shape for kind in types])
    with np.errstate(all="ignore"):
        sample = function(*map(_stand_in, types, integers))
    dtype = numeric((sample[part] if isinstance(sample, tuple) else sample).dtype)
    return Operation(Kind.POINTWISE, template, Type(shape, dtype), types, folds=_FOLDS.get(function))


def _apply(function: Callable[..., Any], template: str, values: Sequence[Any], part: int = 0) -> Node:
    nodes = _operands(values)
    integers = tuple([node.value if node.type.weak is int else None for node in nodes])
    operation = _operation(function, template, tuple([node.type for node in nodes]), integers, part)
    has_integers = integers.count(None) < len(integers)
    if has_integers and operation.result.dtype.kind in "fc" and function in _OPERATORS:
        # So that 1 and 0.5 are the same structure.
        keep = 1 if function in _FOLDS else None
        floats = [
            n if i is None or k == keep else float(i)
            for k, (n, i) in enumerate(zip(nodes, integers, strict=True))
        ]
        if float in map(type, floats):
            return _apply(function, template, floats)
    return Node(operation, nodes)


@functools.cache
def _template(function: np.ufunc) -> str:
    if function in _OPERATORS:
        return f"({{0}} {_OPERATORS[function]} {{1}})"
    name = function.__name__
    if getattr(np, name, None) is not function or function.signature:
        raise TypeError(f"lazy arrays take NumPy's own elementwise ufuncs, and {name} is not one")
    return f"np.{name}({', '.join(f'{{{k}}}' for k in range(function.nin))})"


def ufunc(function: np.ufunc, *values: Any) -> Node:
    """For a ufunc with one result."""
    return _apply(function, _template(function), values)


def ufunc_results(function: np.ufunc, *values: Any) -> Node | tuple[Node, ...]:
    if function.nout == 1:
        return ufunc(function, *values)
    if function is np.divmod:
        return ufunc(np.floor_divide, *values), ufunc(np.remainder, *values)
    return tuple(_apply(function, f"{_template(function)}[{k}]", values, k) for k in range(function.nout))


def power(base: Any, exponent: Any) -> Node:
    """The operator, which NumPy treats apart from the ufunc where the exponent is a Python number."""
    if isinstance(base, Handle) and type(exponent) in (int, float) and base._node.shape:
        return _apply(pow, "({0} ** {1})", (base, exponent))
    return ufunc(np.power, base, exponent)


def where(condition: Any, x: Any, y: Any, /) -> Node:
    nodes = (as_node(condition), *_operands((x, y)))
    return _apply(
        np.where, "np.where({0}, {1}, {2})" + ("" if any(n.shape for n in nodes) else "[()]"), nodes
    )


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node:
    node = as_node(a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if node.dtype.kind in "iu":  # NumPy ignores a limit that the dtype cannot reach.
        low = None if type(low) is int and low <= np.iinfo(node.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(node.dtype).max else high
    if low is None:
        return node if high is None else ufunc(np.minimum, node, high)
    return (
        ufunc(np.maximum, node, low)
        if high is None
        else _apply(np.clip, "np.clip({0}, {1}, {2})", (node, low, high))
    )


def _unary(template: str, node: Node, dtype: np.dtype, kind: Kind = Kind.POINTWISE) -> Node:
    return Node(Operation(kind, template, Type(node.shape, dtype), (node.type,)), (node,))


def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Node:
    node, dtype = as_node(x), numeric(dtype)
    if node.dtype == dtype:
        return node
    if node.dtype.kind == "c" and dtype.kind in "iuf":
        raise TypeError(f"converting {node.dtype} to {dtype} would drop the imaginary part: take .real first")
    if node.operation.kind is Kind.GIVEN and not node.shape:
        return given(np.asarray(node.value).astype(dtype))
    whole = f".astype({literal(dtype)})"
    return _unary(f"{{0}}{whole}" if node.shape else f"np.array({{0}}){whole}[()]", node, dtype)


def _component(name: str, node: Node) -> Node:
    return _unary(
        f"{{0}}.{name}", node, np.finfo(node.dtype).dtype, Kind.VIEW if node.shape else Kind.POINTWISE
    )


def real(val: Any) -> Node:
    node = as_node(val)
    return _component("real", node) if node.dtype.kind == "c" else node


def imag(val: Any) -> Node:
    node = as_node(val)
    return _component("imag", node) if node.dtype.kind == "c" else full(node.shape, 0, node.dtype)


def angle(z: Any) -> Node:
    node = as_node(z)
    return ufunc(np.arctan2, imag(node) if node.dtype.kind == "c" else 0, real(node))


def rounded(a: Any, decimals: int = 0) -> Node:
    node = as_node(a)
    if node.dtype.kind in "iu" and decimals >= 0:
        return node
    np.round(_stand_in(node.type), decimals)  # Booleans have no decimals, and should fail now.
    return _apply(np.round, f"np.round({{0}}{f', {literal(decimals)}' if decimals else ''})", (node,))


def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Node:
    left, right = _operands((a, b))
    if right.type.weak:
        right = given(b, np.result_type(_stand_in(left.type), 1.0))
    elif right.dtype.kind not in "fc":
        right = astype(right, float)
    # The compiler takes an array on the right.
    field = "np.array([{1}])" if left.shape and not right.shape else "{1}"
    template = f"np.isclose({{0}}, {field}, {{2}}, {{3}})"
    return _apply(np.isclose, template, (left, right, float(rtol), float(atol)))


def full(shape: Shape, value: Any, dtype: np.dtype) -> Node:
    number = given(np.full((), value, dtype))
    if not shape:
        return number
    template = f"np.full({literal(shape)}, {{0}})"
    return Node(Operation(Kind.FRESH, template, Type(shape, dtype), (number.type,)), (number,))
