"""Lazy arrays: their functions, their errors, and the page that describes them."""

import copy
import math
import pickle
import re
import threading

import numpy as np
import pytest
from support.generators.lazy_programs import assert_computes, put
from support.oracle import ROOT

import stencil_nb
from stencil_nb import lazy

rng = np.random.default_rng(0)
U, V, X = rng.random((4, 6)), rng.random((4, 6)), rng.random(6)
INPUTS = {"u": U, "v": V, "x": X, "z": X + 1j * X[::-1], "k": np.array([3, 0, 5, 1], np.int32)}
PAGE = (ROOT / "docs/lazy.md").read_text(encoding="utf-8")


def section(title):
    return PAGE.split(f"## {title}\n")[1].split("\n## ")[0]


def assert_expression(text, **options):
    def program(*arrays):
        return eval(text, {"np": np, "put": put}, dict(zip(INPUTS, arrays, strict=True)))

    assert_computes(program, *INPUTS.values(), rtol=1e-14, **options)


FUNCTIONS = [
    "2 * u - v / 3",
    "u**2 + 2**v",
    "-u // 0.25 % 3",
    "(u > v) & ~(u == 1)",
    "k << 1 ^ k",
    "divmod(k, 3)",
    "abs(z * 1j)",
    "np.hypot(np.exp(u), x)",
    "np.maximum.reduce(u)",
    "np.bitwise_xor.reduce(k)",
    "np.subtract.outer(x, k)",
    "u[1:-1, ::-2]",
    "u[..., None, 0]",
    "u[1, -1]",
    "u[[2, 0], 1:]",
    "x[k]",
    "x[np.arange(6) > 2]",
    "np.take(u, k, axis=1)",
    "np.where(u > v, u, 0)",
    "u.clip(0.2, 0.8)",
    "np.isclose(u, v, atol=0.3)",
    "np.round(9 * u)",
    "u.astype(np.float32)",
    "z.real + z.imag",
    "np.angle(z.conj())",
    "np.zeros_like(u)",
    "np.ones_like(k)",
    "np.full_like(u, 2, dtype=int)",
    "u.copy()",
    "u.T",
    "u.mT",
    "u.diagonal()",
    "np.swapaxes(u, 0, 1)",
    "np.moveaxis(u[None], 0, 2)",
    "u.reshape(3, -1)",
    "u.T.ravel()",
    "np.expand_dims(x, 1)",
    "u[:1].squeeze()",
    "np.flip(u)",
    "np.fliplr(np.flipud(u))",
    "np.broadcast_to(x, (2, 6))",
    "np.concatenate([u, v], 1)",
    "np.stack([u, v], -1)",
    "np.vstack([u, x])",
    "np.hstack([x, k])",
    "np.pad(u, 1)",
    'np.pad(u, (1, 2), "wrap")',
    "np.repeat(u, 2, axis=1)",
    "np.tile(x, (2, 3))",
    "np.roll(u, 1, 0)",
    "np.diff(u, 2, axis=0)",
    "np.gradient(u, 0.1, 0.2)",
    "u.sum()",
    "u.prod(0)",
    "u.mean(1, keepdims=True)",
    "u.var()",
    "u.std(0, ddof=1)",
    "u.max(0) - u.min()",
    "np.ptp(x)",
    "u.argmax()",
    "u.argmin(0)",
    "(u > 0.9).any(1)",
    "(u > 0).all()",
    "np.count_nonzero(k)",
    "np.linalg.norm(u, axis=1)",
    "u @ x",
    "u @ v.T",
    "np.dot(x, x)",
    "np.vdot(z, z)",
    "np.inner(u, v)",
    "np.outer(x, k)",
    "np.tensordot(u, v, (0, 0))",
    "np.trace(u)",
    'np.einsum("ij,kj->ik", u, v)',
]
PATTERNS = [
    *re.findall(r"\| `(.*)` \| `(.*)` \|", section("Patterns")),
    ('lazy.reshape(a, "m n -> n m")', "a.T"),
    ('lazy.reshape(a[:1], "1 n -> n 1")', "a[0, :, None]"),
    ("lazy.reshape(a, (3, -1))", "a.reshape(3, -1)"),
]
CORNERS = [
    "u",
    "(u, u, u + 1, u.T)",
    "(np.isclose(k, 3), np.isclose(u, u.max()), np.isclose(3, k), np.isclose(z, 1j, atol=0.9))",
    "np.isclose(np.full_like(x, 0.1, np.float32), 0.1, rtol=0, atol=0)",
    "(u.repeat(2), u.repeat([1, 0, 3, 2], 0), u.repeat(0, -1), np.tile(u, 2), np.tile(u.sum(), 3))",
    "(np.inner(x, 2), np.inner(x, x), u.reshape(2, 3, 4).diagonal(), u.reshape(2, 3, 4).trace())",
    "(np.take(x, np.arange(6) < 2), np.take(x, [True, False]), np.take(x, k > 2), np.take(x, []))",
    "(np.angle(u > v), np.angle(k - 2), np.angle(u - v))",
    "(x[:2] + [x[0], 1], put(u, (np.s_[:2], [x, 2 * x])), x[[k[0], k[1]]], np.full_like(x[:2], [x[3], 1]))",
    "(u[:0] + 1, u[:0].sum(0), u[:, :0].prod(1))",
    "u.astype(np.float32) * 0.1 + 3",
    "u.astype(np.float32) * np.float64(0.1)",
    "u.astype(np.float32) * 1j",
    "(k + 1, k / 2, 2.5 * k, 7 // (k + 1), k**2, k > 2**40, k + True)",
    "(u**-1, u**0.5, u.sum() ** 2, np.power(u, 3), (u > v) ** 2)",
    "(u + np.inf, u * np.nan, np.copysign(u, -0.0))",
    "(X + u, np.float32(2) * u, [1, 2, 3, 4] * k, V < u)".replace("X", "np.arange(6.0)").replace(
        "V", "np.eye(4, 6)"
    ),
    "(u.sum()[None], u.sum()[...], u.max().reshape(1, 1), u[0, 0, ...], u[:1, :1].reshape(()))",
    "(u.sum().astype(int), u.sum().sum(), np.where(u.sum() > 1, u[0, 0], 2), u.max().clip(0, 0.5))",
    "(z.sum().real, u.imag, np.stack([u.sum(), u.max()]), np.broadcast_to(u.sum(), 3))",
    "(u[k % 4, k], u[:, k], u[k[1]], u[np.eye(4, 6, dtype=bool)], u[..., np.arange(6) % 2 == 0])",
    "(u.clip(None, 0.5), np.clip(u, min=v), k.clip(-(2**40), 2), np.round(k))",
    "(np.pad(u, ((0, 1), (2, 0)), constant_values=3), np.pad(k, 2, 'reflect'), np.roll(u, 5))",
    "(np.gradient(k), np.gradient(x, np.float64(2)), np.diff(u > v), np.concatenate([u, x], None))",
    "((u > v).sum(), k.mean(), k.sum(dtype=np.int8), u.sum((0, 1), keepdims=True), k.prod())",
    "(np.linalg.norm(z), np.linalg.norm(k, 1), np.linalg.norm(u, np.inf, 0), np.fmax.reduce(u, None))",
    "(np.where(u > 0.8, np.nan, u).argmax(1), np.ones_like(u).argmin(keepdims=True))",
    "(put(k, (0, 2.9), (np.s_[1:3], 9 * x[:2])), put(u, (0, v[:1])), put(u.sum(), (..., 1)))",
    "(put(x, ([4, 1], x[:2])), put(x, (k, 0)), put(u, (u > v, -1)), put(x, (np.arange(6) > 3, x[:2])))",
]


def test_the_tables_were_found():
    assert len(FUNCTIONS) > 60 and len(PATTERNS) == 9


def test_every_function_on_the_page_has_a_case():
    names = re.findall(r"`([^`]+)`", section("NumPy's functions").partition("\n- ")[2])
    assert len(names) > 50
    assert [name for name in names if not re.search(rf"\.{name}\b", " ".join(FUNCTIONS))] == []


@pytest.mark.parametrize("text", FUNCTIONS + CORNERS)
def test_expression(text, on_reference):
    assert_expression(text, target="numpy")
    assert_expression(text)


@pytest.mark.slow
@pytest.mark.parametrize("text", FUNCTIONS)
def test_expression_on_each_target(text, target):
    assert_expression(text, target=target)


@pytest.mark.parametrize(("call", "in_numpy"), PATTERNS)
def test_pattern(call, in_numpy, on_reference):
    assert_computes(lambda a: eval(call if isinstance(a, lazy.Array) else in_numpy, globals(), {"a": a}), U)


def test_the_pages_examples_run():
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.S):
        exec(block, namespace)
    assert f"```text\n{lazy.source(namespace['u'])}```" in PAGE


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij->ji", [(2, 3)]),
        ("ba", [(2, 3)]),
        ("ii->i", [(3, 3)]),
        ("ii", [(3, 3)]),
        ("ij, jk", [(2, 3), (3, 4)]),
        ("ij,ij->", [(2, 1), (2, 3)]),
        ("...ij,...j->i...", [(5, 1, 2, 3), (4, 3)]),
        ("i...,i", [(2, 3, 4), (2,)]),
        (",i,j", [(), (2,), (3,)]),
    ],
)
def test_einsum(subscripts, shapes, on_reference):
    operands = [np.asarray(rng.random(shape)) for shape in shapes]
    assert_computes(lambda *arrays: np.einsum(subscripts, *arrays), *operands, rtol=1e-14)


@pytest.mark.parametrize("function", [np.matmul, np.dot])
@pytest.mark.parametrize(
    "shapes", [[(3,), (3,)], [(3,), (2, 3, 4)], [(5, 1, 2, 3), (4, 3, 2)], [(2, 4, 3), (3, 2)]]
)
def test_products_of_any_rank(function, shapes, on_reference):
    assert_computes(function, *(rng.integers(9, size=shape) for shape in shapes))


def test_map_broadcasts_and_returns_several(on_reference):
    total, one = lazy.compute(*lazy.map(lambda a, b: (a + b, 1), U[:, :1], X), strict=True)
    np.testing.assert_array_equal(total, U[:, :1] + X)
    np.testing.assert_array_equal(one, np.ones((4, 6), int), strict=True)


@pytest.mark.parametrize(("dtype", "number"), [(np.float32, 0.1), (np.int8, 3), (np.float32, 1j)])
def test_a_python_number_gives_way_in_map(dtype, number, on_reference):
    small = (9 * X).astype(dtype)
    mapped = lazy.map(lambda a, b: a * b, small, number)
    np.testing.assert_array_equal(lazy.compute(mapped, strict=True), small * number, strict=True)


@pytest.mark.parametrize("length", [1, 2, 7, 13, 16])
def test_reduce_keeps_the_order(length, on_reference):
    digits = rng.integers(1, 10, (2, length))
    number, _ = lazy.reduce(lambda a, p, b, q: (a * q + b, p * q), (digits, 10), axis=1)
    assert lazy.compute(number, strict=True).tolist() == [int("".join(map(str, row))) for row in digits]


def test_reduce_takes_ufuncs_and_several_axes(on_reference):
    results = lazy.compute(lazy.reduce(np.add, U), lazy.reduce(lambda a, b: np.minimum(a, b), U, None))
    np.testing.assert_allclose(results[0], U.sum(0), rtol=1e-15)
    assert results[1] == U.min()


def test_fuse_finds_the_shape_and_the_dtype(on_reference):
    row = np.arange(3, dtype=np.float32)
    fused = lazy.fuse((0, row), (np.s_[1:3, :2], 7), (np.s_[1:, 2], row[1:]))
    want = np.array([[0, 1, 2], [7, 7, 1], [7, 7, 2]], np.float32)
    np.testing.assert_array_equal(lazy.compute(fused, strict=True), want, strict=True)
    assert np.asarray(lazy.fuse((np.s_[:0:-1], row), (0, 9), shape=4)).tolist() == [9, 2, 1, 0]


def test_fuse_finds_exactly_the_overlaps():
    for _ in range(300):
        one, other = (slice(*rng.integers(20, size=2), rng.choice([-3, -1, 1, 2, 4, 5])) for _ in range(2))
        with pytest.raises(ValueError) as caught:
            lazy.fuse((one, 1), (other, 2), shape=30)
        assert ("overlap" in str(caught.value)) == bool({*range(30)[one]} & {*range(30)[other]})


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("u + u.T", ValueError, "(4, 6) and (6, 4)"),
        ("np.where(u > 0, u[0, :2], 0)", ValueError, "(4, 6) and (2,)"),
        ("lazy.map(np.add, u, u.T)", ValueError, "(4, 6) and (6, 4)"),
        ("u @ u", ValueError, "(4, 6) and (4, 6)"),
        ("np.tensordot(u, u, 1)", ValueError, "(4, 6) and (4, 6)"),
        ("lazy.einsum('ij,jk', u, u)", ValueError, "(4, 6) and (4, 6)"),
        ("lazy.einsum('ijk', u)", ValueError, "(4, 6)"),
        ("lazy.einsum('ij->k', u)", ValueError, "letters from the operands"),
        ("lazy.einsum('ij,j', u)", ValueError, "2 terms for 1"),
        ("lazy.einsum('i{0}', u)", ValueError, "each term is letters"),
        ('lazy.einsum("ij\'", u)', ValueError, "each term is letters"),
        ("np.stack([u, u.T])", ValueError, "(4, 6) and (6, 4)"),
        ("np.concatenate([u, u[0]])", ValueError, "(4, 6) and (6,)"),
        ("np.broadcast_to(u, 6)", ValueError, "(4, 6)"),
        ("u.reshape(5, 5)", ValueError, "(4, 6)"),
        ("u.sum(2)", np.exceptions.AxisError, "(4, 6)"),
        ("u[:0].max()", ValueError, "(0, 6)"),
        ("np.pad(u, -1)", ValueError, "(4, 6)"),
        ("np.pad(u, 1, 'mean')", ValueError, "modes"),
        ("u[4]", IndexError, "(4, 6)"),
        ("u[[0, -5]]", IndexError, "(4, 6)"),
        ("u[0, 0, 0]", IndexError, "(4, 6)"),
        ("u[np.ones(3, bool)]", IndexError, "(3,) does not fit the shape (4, 6)"),
        ("u[u > 0]", IndexError, "np.where"),
        ("u['0']", IndexError, "an index holds"),
        ("u['0':]", TypeError, "integer"),
        ("np.roll(u, '1', 0)", TypeError, "integer"),
        ("lazy.overwrite(u, (np.s_[1:], u))", ValueError, "(4, 6) does not fit its place, of shape (3, 6)"),
        ("lazy.overwrite(u, 0, 1)", TypeError, "pairs"),
        ("lazy.overwrite(u, (0, u[0] * 1j))", TypeError, "imaginary"),
        ("lazy.overwrite(u.astype(np.uint8), (0, 300))", OverflowError, "300"),
        ("u.astype(np.uint8) + 300", OverflowError, "300"),
        ("lazy.fuse((np.s_[:4], u), (np.s_[3:], u))", ValueError, "pieces 0 and 1 overlap"),
        ("lazy.fuse((np.s_[:4], u), (np.s_[5:], u))", ValueError, "48 of the 54"),
        ("lazy.fuse((np.s_[:-1], u))", ValueError, "shape="),
        ("lazy.fuse((np.s_[:], 1))", ValueError, "shape="),
        ("lazy.reshape(u, 'a -> a')", ValueError, "(4, 6)"),
        ("lazy.reshape(u, 'a b')", ValueError, "'->'"),
        ("lazy.reshape(u, 'a b -> a')", ValueError, "b has length 6"),
        ("lazy.reshape(u, 'a b -> a b c')", ValueError, "c="),
        ("lazy.reshape(u, 'a b -> a a b')", ValueError, "twice"),
        ("lazy.reshape(u, 'a (b c) -> a b c', c=4)", ValueError, "length 6"),
        ("lazy.reshape(u, 'a b -> a b*2')", ValueError, "not an axis"),
        ("lazy.reshape(u, 'a b -> (a b')", ValueError, "not an axis"),
        ("lazy.reduce(np.subtract, u)", ValueError, "associative"),
        ("lazy.reduce(u, np.add)", TypeError, "function first"),
        ("u.sum().item()", AttributeError, "lazy.compute"),
        ("np.round(u > 0, 1)", TypeError, "bool"),
        ("u.repeat(u[0].astype(int), 1)", TypeError, "depend on the data"),
        ("u.repeat(-1)", ValueError, "-1"),
        ("u[0].diagonal()", ValueError, "(6,)"),
        ("lazy.map(u, np.sin)", TypeError, "function first"),
        ("lazy.map(max, u, u)", TypeError, "write np.maximum"),
        ("lazy.reduce(sum, u)", TypeError, "write np.add"),
        ("lazy.reduce(np.min, u)", TypeError, "write np.minimum"),
        ("lazy.overwrite(u.astype(np.uint8), (np.s_[0, :2], [1, 300]))", OverflowError, "300"),
        ("u + [u[0], u]", ValueError, "(6,) and (4, 6)"),
        ("lazy.map(math.sin, u)", TypeError, "math"),
        ("lazy.map(lambda a: a if a > 0 else 0, u)", TypeError, "np.where"),
        ("u.__setitem__(0, 1)", TypeError, "lazy.overwrite"),
        ("np.add(u, 1, out=U.copy())", TypeError, "out="),
        ("U.copy().__iadd__(u)", TypeError, "out="),
        ("u.sum(out=np.zeros(()))", TypeError, "out="),
        ("u.sum(where=True)", TypeError, "'where'"),
        ("np.sort(u)", TypeError, "numpy.sort has no lazy form"),
        ("np.add.accumulate(u)", TypeError, "add.accumulate has no lazy form"),
        ("np.frompyfunc(abs, 1, 1)(u)", TypeError, "NumPy's own"),
        ("u & u", TypeError, "bitwise_and"),
        ("lazy.array(['a'])", TypeError, "booleans or numbers"),
        ("u + np.ma.masked_less(U, 0.5)", TypeError, "mask"),
        ("lazy.compute(u, target='nmba')", ValueError, "Did you mean"),
        ("lazy.compute(u[lazy.array([9])])", IndexError, "9"),
    ],
)
def test_error(text, error, message, on_reference):
    with pytest.raises(error, match=re.escape(message)):
        eval(text, {"np": np, "lazy": lazy, "math": math, "U": U, "u": lazy.array(U)})


def test_an_array_keeps_the_values_that_it_was_made_from(on_reference):
    x = np.ones(3)
    copied, borrowed = lazy.array(x), lazy.array(x, copy=False)
    before = copied + x
    x[0] = 5
    after, alias = copied + x, copied
    alias += 1
    results = lazy.compute(copied, borrowed, before, after, alias)
    assert [result[0] for result in results] == [1, 5, 2, 6, 2]
    assert x.flags.writeable


def test_it_behaves_as_a_python_object(on_reference):
    u = lazy.array([lazy.array(X), X + 1], np.float32)
    assert repr(u) == "lazy.Array(shape=(2, 6), dtype=float32)"
    assert (len(u), u.size, u.ndim, np.shape(u), np.size(u, 1)) == (2, 12, 2, (2, 6), 6)
    assert [row.shape for row in u] == [(6,), (6,)]
    assert copy.deepcopy(u) is u
    np.testing.assert_array_equal(np.asarray(pickle.loads(pickle.dumps(u)), float), np.float32([X, X + 1]))


def test_a_ufunc_with_no_compiled_form_is_a_fallback(on_reference):
    assert_expression("(np.logaddexp(u, v) + 1, *np.modf(9 * u))", strict=False)
    assert any("logaddexp" in fallback.reason for fallback in lazy.report().fallbacks)
    with pytest.raises(stencil_nb.CompileError, match="logaddexp"):
        lazy.compute(np.logaddexp(lazy.array(U), V), strict=True)


def test_a_cell_leaves_a_graph_to_compile_for_itself(on_reference):
    namespace = {"lazy": lazy, "u": lazy.array(U)}
    cell = "for _ in range(3):\n    u = lazy.overwrite(2 * u, (0, 1))\nw = lazy.compute(u)"
    report = stencil_nb.run(cell, namespace, "numba", strict=True)
    np.testing.assert_array_equal(namespace["w"], put(8 * U, (0, 1)))
    assert lazy.report().kernels and not report.kernels


def test_an_overwrite_whose_pieces_read_its_base(on_reference):
    def program(u):
        fresh = np.concatenate([u.T.T, u])
        return put(fresh, (0, fresh[-1]), (-1, fresh[0]), (np.s_[:, 0], 2 * fresh[:, 1]))

    assert_computes(program, U)


def test_each_thread_has_its_own_report():
    lazy.compute(lazy.array(U) + 1, target="numpy")
    mine, seen = lazy.report(), []
    thread = threading.Thread(target=lambda: seen.append(lazy.report()))
    thread.start()
    thread.join()
    assert mine.target == "numpy" and seen == [None]
