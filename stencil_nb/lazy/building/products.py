"""Products of dense arrays. They are printed as NumPy's calls, and the compiler fuses them or calls BLAS."""

import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from stencil_nb.lazy.building import elementwise, reductions, shapes
from stencil_nb.lazy.building.indexing import subscript
from stencil_nb.lazy.building.inputs import as_node
from stencil_nb.lazy.graph import Kind, Node, record

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _shapes(nodes: Sequence[Node]) -> str:
    return " and ".join(str(node.shape) for node in nodes)


def matmul(x1: Any, x2: Any, /) -> Node:
    left, right = nodes = as_node(x1), as_node(x2)
    try:
        if not (left.shape and right.shape) or left.shape[-1] != right.shape[-min(2, right.ndim)]:
            raise ValueError
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ValueError(f"matmul: the shapes {_shapes(nodes)} do not fit together") from None
    shape = (*batch, *left.shape[-2:-1], *(right.shape[-1:] if right.ndim > 1 else ()))
    return record(Kind.FRESH, "({0} @ {1})", shape, np.result_type(left.dtype, right.dtype), *nodes)


def dot(a: Any, b: Any) -> Node:
    left, right = as_node(a), as_node(b)
    if not (left.shape and right.shape):
        return elementwise.ufunc(np.multiply, left, right)
    return matmul(left, right) if right.ndim <= 2 else tensordot(left, right, (-1, -2))


def vdot(a: Any, b: Any, /) -> Node:
    left = shapes.ravel(a)
    return matmul(elementwise.ufunc(np.conjugate, left) if left.dtype.kind == "c" else left, shapes.ravel(b))


def outer(a: Any, b: Any) -> Node:
    return elementwise.ufunc(np.multiply, subscript(shapes.ravel(a), (slice(None), None)), shapes.ravel(b))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Node:
    left, right = nodes = as_node(a), as_node(b)
    sides = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    mine, theirs = (shapes.axes_of("tensordot", node, side) for node, side in zip(nodes, sides, strict=True))
    if [left.shape[k] for k in mine] != [right.shape[k] for k in theirs]:
        raise ValueError(f"tensordot: the shapes {_shapes(nodes)} differ along the axes {mine} and {theirs}")
    first, rest = string.ascii_letters[: left.ndim], string.ascii_letters[left.ndim :]
    second = "".join(first[mine[theirs.index(k)]] if k in theirs else rest[k] for k in range(right.ndim))
    result = "".join(letter for letter in first + second if (letter in first) != (letter in second))
    return einsum(f"{first},{second}->{result}", left, right)


def inner(a: Any, b: Any, /) -> Node:
    left, right = as_node(a), as_node(b)
    return tensordot(left, right, (-1, -1)) if left.shape and right.shape else dot(left, right)


def trace(a: Any) -> Node:
    return reductions.total(shapes.diagonal(a), -1)


def einsum(subscripts: str, /, *operands: Any, optimize: Any = None) -> Node:
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes its subscripts as a string, not {type(subscripts).__name__}")
    nodes = [as_node(operand) for operand in operands]
    try:
        terms, result = _spelt_out(subscripts.replace(" ", ""), nodes)
        lengths = _lengths(terms, nodes)
    except ValueError as error:
        raise ValueError(f"einsum {subscripts!r:.80} of the shapes {_shapes(nodes)}: {error}") from None
    if len(nodes) == 1 and sorted(terms[0]) == sorted(result):
        return shapes.transpose(nodes[0], [terms[0].index(letter) for letter in result])
    # Letters are renamed in order of appearance, so that their choice is no part of the structure.
    names = str.maketrans(dict(zip(lengths, string.ascii_letters, strict=False)))
    text = f"{','.join(terms)}->{result}".translate(names)
    fields = ", ".join(f"{{{k}}}" for k in range(len(nodes)))
    is_view = len(nodes) == 1 and set(terms[0]) == set(result)
    shape, dtype = tuple(lengths[letter] for letter in result), np.result_type(*(n.dtype for n in nodes))
    template = f"np.einsum('{text}', {fields}{', optimize=True' if optimize else ''})" + (
        "[()]" if optimize and not shape else ""
    )
    return record(Kind.VIEW if is_view else Kind.FRESH, template, shape, dtype, *nodes, reorders=True)


def _spelt_out(subscripts: str, nodes: Sequence[Node]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with letters in the place of each ellipsis."""
    inputs, arrow, output = subscripts.partition("->")
    texts = inputs.split(",")
    matches = [match for text in (*texts, output) if (match := _TERM.fullmatch(text))]
    if len(matches) <= len(texts):
        raise ValueError("each term is letters, with at most one '...'")
    last = matches.pop()
    if len(texts) != len(nodes):
        raise ValueError(f"it has {len(texts)} terms for {len(nodes)} operands")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    terms, widest = [], 0
    for match, node in zip(matches, nodes, strict=True):
        extra = node.ndim - len(match[1] + match[3])
        if extra < 0 or (extra and not match[2]) or extra > len(spare):
            raise ValueError(f"the term {match[0]!r} does not fit the shape {node.shape}")
        terms.append(match[1] + spare[:extra][::-1] + match[3])
        widest = max(widest, extra)
    batch = spare[:widest][::-1]
    if not arrow:
        return terms, batch + "".join(sorted(c for c in set(inputs) - set(",.") if inputs.count(c) == 1))
    result = last[1] + batch + last[3]
    if (batch and not last[2]) or len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise ValueError("the result needs different letters from the operands, and '...' if they have one")
    return terms, result


def _lengths(terms: Sequence[str], nodes: Sequence[Node]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for term, node in zip(terms, nodes, strict=True):
        for letter, length in zip(term, node.shape, strict=True):
            known = lengths.get(letter, 1)
            if node.shape[term.index(letter)] != length or (1 not in (known, length) and known != length):
                raise ValueError(f"the axes called {letter!r} have the lengths {known} and {length}")
            lengths[letter] = length if known == 1 else known
    return lengths
