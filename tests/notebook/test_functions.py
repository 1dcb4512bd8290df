"""A function from a `%%stencil` cell is the one that its `def` made, and later cells run it compiled."""

import gc
import inspect
import marshal
import multiprocessing
import pickle
import sys
import traceback
import types
import weakref

import numba
import numpy as np
import pytest

import stencil_nb
from stencil_nb.runtime import hooking
from stencil_nb.runtime.snapshots.private_copy import PrivateCopy

MAGIC = "%%stencil -q -t numba --strict\n"
SMOOTH = "def smooth(u, k=0.25):\n    'Once.'\n    u[1:-1] += k * (u[2:] - u[:-2])\n    return u\n"
SMOOTHED = [0, 2, 6, 9]


def squares():
    return np.arange(4.0) ** 2


def test_it_is_one_object_everywhere(run):
    cell = """
def step(u, scheme=smooth):
    return scheme is smooth, scheme(u)
table, alias, kept = {"a": smooth}, smooth, [smooth]
class Solver:
    scheme = staticmethod(smooth)
smooth.calls = 3
"""
    run(MAGIC + SMOOTH + cell, u=squares())
    assert run("step(u)[0] and smooth is table['a'] is alias is kept[0] is Solver.scheme")
    assert run("vars(smooth)") == {"calls": 3}
    assert run("table['a'](u); alias.report").kernels


def test_it_describes_itself_as_without_the_magic(run):
    def described(function):
        code = function.__code__
        names = "co_name co_qualname co_varnames co_flags co_firstlineno co_freevars co_cellvars"
        parts = [getattr(code, name) for name in names.split()]
        return *parts, inspect.getsource(function), inspect.getfullargspec(function), function.__doc__

    cell = "@(lambda f: f)\ndef f(a, /, b: int = 1, *c, d=2, **e):\n    'Doc.'\n    return lambda: a\nf"
    assert described(run(MAGIC + cell)) == described(run("# Plain.\n" + cell))


def test_every_kind_of_parameter_arrives(run):
    run(MAGIC + "def f(u, /, b=1, *c, d=2, **e):\n    u += b\n    return b, c, d, e", u=squares())
    assert run("f(u)") == (1, (), 2, {})
    assert run("f(u, 3, 4, 5, d=6, u=7, c=8)") == (3, (4, 5), 6, {"u": 7, "c": 8})
    assert run("f.__defaults__ = (9,); f(u)")[0] == 9
    assert run("f.report").kernels and run("u").tolist() == [13, 14, 17, 22]


def test_closures_lambdas_and_recursion(run):
    cell = """
def make(count):
    def halve(u, depth):
        nonlocal count
        count += 1
        u *= 0.5
        return halve(u, depth - 1) if depth else count
    return halve
halve, other, double = make(0), make(10), lambda u: 2 * u
"""
    run(MAGIC + cell, u=np.full(3, 8.0))
    assert run("halve(u, 1), other(u, 0), double(u).tolist()") == (2, 11, [2, 2, 2])
    assert run("halve.report.kernels and other.report.kernels and double.report.kernels")
    assert run("type(halve)(halve.__code__, globals(), closure=other.__closure__)(u, 0)") == 12


def test_a_copy_in_another_namespace_uses_that_one(run):
    function = run(MAGIC + "def scale(u):\n    return k * u\nscale", k=2)
    for code in (function.__code__, marshal.loads(marshal.dumps(function.__code__))):
        assert types.FunctionType(code, {"k": 3})(np.ones(2)).tolist() == [3, 3]


def test_the_panel_can_copy_one_that_has_a_report(shell, run, monkeypatch):
    monkeypatch.setattr("stencil_nb.runtime.reach.reachable.is_installed_module", lambda module: True)
    run(MAGIC + "def step():\n    u[:] += 1", u=np.zeros(2))
    run("step()")
    code = compile("step()", "<cell>", "exec")
    copied = PrivateCopy(code, shell.user_ns).namespace
    exec(code, copied)
    assert (copied["u"][0], shell.user_ns["u"][0]) == (2, 1)


def test_it_can_be_pickled(run):
    from numba import cloudpickle

    smooth = run(MAGIC + SMOOTH + "smooth")
    smooth(squares())
    assert pickle.loads(pickle.dumps(smooth)) is smooth
    by_value = cloudpickle.dumps(smooth)
    assert b"stencil_nb" not in by_value.replace(smooth.__code__.co_filename.encode(), b"")
    assert pickle.loads(by_value)(squares()).tolist() == SMOOTHED


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pool_can_call_it(run):
    smooth = run(MAGIC + SMOOTH + "smooth")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(smooth, (squares(),)).tolist() == SMOOTHED


def test_numba_compiles_it(run):
    run(MAGIC + "def scale(x, k=2):\n    return k * x")
    assert numba.njit(run("scale"))(1.5) == 3


def test_jax_traces_it(run):
    jax = pytest.importorskip("jax")
    energy = run(MAGIC + "def energy(x):\n    return (k * x * x).sum()\nenergy", k=np.ones(2, np.float32))
    assert jax.jit(jax.grad(energy))(np.ones(2, np.float32)).tolist() == [2, 2]
    assert stencil_nb.to_jax(energy)(np.ones(2, np.float32)) == 2


@pytest.mark.parametrize(
    "cell",
    [
        "def f(x): return x * x",
        "import math\nk = 2\ndef f(x): return max(0, math.exp(-k * x)) + np.sin(x) * np.pi",
        "def f(n): return n if n < 2 else g(n - 1)\ndef g(n): return f(n - 1)",
        "p = {'k': (1, 2)}\ndef f(x): return np.where(x > 0, p['k'][0], 0)",
        "class P:\n    k = 1\np = P()\ndef f(x): return p.k * x",
        "table = np.ones((9, 2))\ndef f(n): return table[n, 0]",
        "log = []\ndef f(x): log.append(sum(k * x for k in range(3)))",
        "f = (lambda k: lambda x: k * x)(2)",
    ],
)
def test_a_scalar_helper_starts_no_session(run, monkeypatch, cell):
    run(MAGIC.replace("--strict", "") + cell)
    monkeypatch.setattr(hooking, "Session", None)
    assert run("f(4), f(4), vars(f)")[2] == {}


@pytest.mark.parametrize(
    ("cell", "change"),
    [
        ("def f(x): return x * x", "x = u"),
        ("k = 1\ndef f(x): return k * x", "k = u"),
        ("p = {'k': 1}\ndef f(x): return p['k'] * x", "p['k'] = u"),
        ("k = 1\ndef g(): return k\ndef f(x): return g() * x", "k = u"),
        ("def g(): return 1\ndef f(x): return g() * x", "def g(): return np.ones(4)"),
        ("class P: k = 1\np = P()\ndef f(x): return p.k * x", "p.k = u"),
        ("table = np.ones(3)\ndef f(x): return table[x] * x", "table = np.ones((3, 4))"),
    ],
)
def test_a_scalar_helper_that_meets_an_array_compiles(run, cell, change):
    run("%%stencil -q -t numba\n" + cell, x=2, u=squares())
    assert run("f(x), f(x), vars(f)")[2] == {}
    run(change)
    assert run("f(x); f.report").kernels


def test_a_time_loop_that_is_given_no_array_compiles_whole(run):
    cell = "def step():\n    u[:] += 1\ndef go(n):\n    for _ in range(n):\n        step()"
    run(MAGIC + cell, u=squares())
    assert run("go(5); go.report.steps") == 5


def test_its_own_attribute_named_report_is_kept(run):
    assert run(MAGIC + SMOOTH + "smooth.report = 'mine'", u=squares()) is None
    assert run("smooth(u); smooth.report") == "mine"


def test_one_that_needs_its_frame_keeps_it_and_says_so(shell, run):
    cell = "def names(u):\n    u += 1\n    return list(locals()), sys._getframe(1).f_locals is globals()"
    run("%%stencil -q -t numba\nimport sys\n" + cell, u=squares())
    assert run("names(u)") == (["u"], True)
    assert "needs the function's own frame" in run("names.report").fallbacks[0].reason


def test_a_traceback_shows_it_once(shell, run):
    run(MAGIC + "def fail(u):\n    u += 1\n    u[1:] = u[:2]", u=squares())
    frames = traceback.extract_tb(shell.run_cell("fail(u)").error_in_exec.__traceback__)[1:]
    assert [frame.line for frame in frames] == ["fail(u)", "u[1:] = u[:2]"]


def test_a_cell_on_numpy_calls_it_in_numpy(run):
    run(MAGIC + SMOOTH, u=squares())
    run("%%stencil -q -t numpy\nsmooth(u)")
    assert run("vars(smooth), u.tolist()") == ({}, SMOOTHED)


def test_no_copy_outlives_a_call_and_the_function_can_be_freed(shell, run):
    run(MAGIC + SMOOTH, u=squares())
    run("smooth(u);")
    functions = (f for f in gc.get_objects() if type(f) is types.FunctionType)
    (only,) = [weakref.ref(f) for f in functions if f.__globals__ is shell.user_ns and f.__name__ == "smooth"]
    run("del smooth")
    assert only() is None
