"""Python around the kernels: what falls back, in which order, and how it is reported."""

import importlib
import sys
import traceback

import numpy as np
import pytest
from support.oracle import run

import stencil_nb

U = np.linspace(0, 1, 12)

UNCOMPILED = {
    "a class and a decorator": """
        import functools
        def twice(f):
            @functools.wraps(f)
            def both(self, *args, **kw): return f(self, f(self, *args, **kw))
            return both
        class Base:
            def go(self, x): return x + 1
        class Box(Base):
            __hidden = 2
            @twice
            def go(self, x): return super().go(x) * self.__hidden
        v = Box().go(u)
        """,
    "try, with, match and del": """
        import contextlib
        for n in range(4):
            try:
                u += 1
                w = u[n * 5]
            except IndexError as error:
                u *= 2
            finally:
                u[0] = n
            with contextlib.suppress(KeyError):
                v = u + 1
                {}[n]
            match n:
                case 1 if u.max() > 0: u -= v
                case _: del v
        """,
    "generators, comprehensions and walruses": """
        def rows():
            for k in range(3):
                yield u * k
        for row in rows():
            u += row
        a = {k: (last := u[k] + 1) for k in range(3)}
        b = sum(x * 2 for x in rows())
        while (u := u / 2).max() > 1: pass
        """,
    "locals, eval and globals": """
        def peek(x):
            y = x + 1
            return sorted(locals()), eval("y * 2")
        names, v = peek(u)
        globals()["w"] = u - 1
        known = sorted(name for name in dir() if not name.startswith("__"))
        """,
    "the order of evaluation": """
        order = []
        def note(x):
            order.append(x)
            u[:] += 1
            return x
        u[note(1)] += note(2)
        v = u * 2 + note(3) + u
        a = u[note(4)], w = note(5), note(6)
        u[note(0)], *rest = note(7), note(8)
        """,
    "a variable that outlives a return": """
        def f(x):
            try:
                y = x * 2
                return y + 1
            finally:
                print(y)
        v = f(u)
        """,
    "subclasses": """
        m = np.ma.masked_greater(u, 0.5)
        for _ in range(2):
            m[1:] = m[:-1] + 1
            top = m.max()
        """,
    "other dtypes": """
        half, swapped, things = u.astype(np.float16), u.astype(">f8"), u.astype(object)
        for _ in range(2):
            half += 1; swapped += 1; things += 1
            bits = u.view(np.int64)
            u[1:] = u[1:] + (bits[:-1] & 1)
        """,
    "overlap that NumPy does not copy": "u[::2] = u[:6]",
    "deep nesting": "".join(f"{' ' * k}for i{k} in range(1):\n" for k in range(15)) + " " * 15 + "u += 1",
    "a long sum": "v = " + " + ".join(["u"] * 600),
}


@pytest.mark.parametrize("name", UNCOMPILED)
def test_any_python_gives_numpys_result(matches_numpy, name):
    matches_numpy(UNCOMPILED[name], strict=False, u=U)


COMPILED = {
    "else after a loop": """
        for limit in (2, 99):
            for n in range(9):
                u += 1
                if u[0] > limit: break
            else:
                u *= -1
        while u[0] < 0:
            u += 1
        else:
            done = True
        """,
    "return from inside a loop": """
        def until(x, limit):
            for n in range(50):
                x += 1
                if x.max() > limit:
                    return n, x * 2
            return -1, x
        first = until(u, 5)
        for k in range(3):
            count, v = until(u, 40 * k)
        """,
    "a variable set on some iterations only": """
        for n in range(7):
            if n % 4 == 1: x, kind = u * n, "odd"
            if n == 99: never = u + 1
            u += 1
        """,
    "a type that changes after the first iteration": """
        total, last = 0, None
        for n in range(4):
            if last is not None: u += last
            last = u * 0.5
            inner = 0
            for m in range(3): inner += u[m]
            total += inner
        """,
    "closures, defaults, keywords and lambdas": """
        def make(rate):
            def step(x, *more, scale=2, shift=1.0):
                nonlocal rate
                rate *= 0.5
                return rate * scale * x + shift + sum(m for m in (x, *more))
            return step
        step, half = make(3.0), lambda x: x / 2
        for _ in range(3):
            u = half(step(u, u, scale=3))
        """,
    "slices that move with the counter": """
        rows = np.zeros((5, 12))
        for n in range(5):
            u[n : n + 3] += 1
            rows[n] = u
            rows[:, n] -= u[2 * n]
            window = u[n + 1 : n + 4]
        """,
    "slices that grow": "for n in range(90):\n    u[: n // 7] += 1",
    "a plot every few steps": """
        frames = []
        for n in range(20):
            old = u.copy()
            u[1:] = old[:-1] * 0.5
            if n % 6 == 0:
                frames.append(old)
                print(n, old[3])
        """,
    "an axis picked by a loop": """
        grid = np.zeros((4, 12)) + u
        for _ in range(2):
            for axis in range(2):
                grid += np.roll(grid, 1, axis)
        """,
    "a carried copy of the counter": """
        last = 0
        for n in range(6):
            u += n - last
            last, j = n, 0
            for i in range(1, 8):
                u[i] = u[j] * 0.5
                j = i
        """,
    "a while test that does the work": """
        def sweep(x):
            x *= 0.5
            return x.max()
        count = 0
        while sweep(u) > 0.01:
            count += 1
            if count == 3: print(count)
        """,
    "a list that changes under its loop": """
        fields = [u, u + 1, u + 2]
        id(0)
        for i, x in enumerate(fields):
            if i < 2: fields[i + 1] = x * 0.5
        """,
    "loops that data ends long before their range does": """
        import math
        m = 1
        for n in range(60):
            for it in range(10**10):
                u *= 1.0 / (2.0 + 0.1 * it)
                if u.max() < 1e-3: break
            m *= 2
            for k in range(m):
                u[0] += 1 / (k - 0.5)
            u += n
            if u.max() > 3: break
        """,
    "helpers with inner functions": """
        def step(x):
            def lap(a): return np.roll(a, 1) - 2 * a + np.roll(a, -1)
            return x + 0.1 * lap(x)
        def scaler(k): return lambda a: a * k
        for t in range(3):
            first, second = [scaler(k) for k in (t, 0.5)]
            u = second(first(step(u)) + 1)
            first = second = None
        """,
    "an integer zero has no sign": "for i in range(12): u[i] = np.arctan2(-min(0, u[i]), -1.0)",
    "filling a slice that grows": "for t in range(5): u[:t].fill(t)",
    "star arguments": """
        numbers = [1, 2, 3]
        def count(*args): return len(args)
        u += max(*(k + 1 for k in range(3)), 0) + count(*numbers, numbers.pop())
        """,
    "partial functions and callable objects": """
        import functools
        class Step:
            def __call__(self, x, rate):
                id(0)
                x *= rate
        def scale(x, rate): x *= rate
        steps = functools.partial(Step(), u, rate=0.5), functools.partial(scale, u, 3)
        for _ in range(2):
            for step in steps: step()
        """,
    "zero-dimensional arrays": "z = np.where(True, 1.0, 2.0)\nfor _ in range(3):\n    z += u[1]\n    u *= z",
    "creation": """
        a, b, c = np.zeros((2, 3), int), np.ones(4, "f4"), np.full((2, 2), 7)
        grid = (np.zeros((3, 12)) + u).T
        d, e, f, g = np.zeros_like(grid), np.full_like(u, 2.5, dtype=int), grid.copy(), np.copy(grid)
        h = np.empty_like(grid)
        h.fill(3)
        angles = np.degrees(u), np.deg2rad(u.astype("f4")), np.rad2deg(u.astype("f4"))
        i = np.clip(grid, 0.2, None) + np.diff(grid, 2, axis=0).max()
        """,
}


@pytest.mark.parametrize("name", COMPILED)
def test_compiles(matches_numpy, name):
    assert not matches_numpy(COMPILED[name], u=U).fallbacks


def test_astype_takes_none_for_float64(matches_numpy):
    cell = "a, b, c = u.astype(None), np.astype(u, None, copy=False), np.array(u, None)"
    matches_numpy(cell, u=U.astype(np.float32))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("u.sum(axis=[0, 1])", "TypeError"),
        ("u.mean(axis=range(2))", "TypeError"),
        ("u.max(axis=False)", "TypeError"),
        ("np.concatenate([u, u], axis=True)", "TypeError"),
        ("np.linalg.norm(u, axis=())", "ValueError"),
        ("np.gradient(u, 1.0, 2.0, axis=(0, 0, 1))", "ValueError"),
        ("np.clip(u, 0.2)", "TypeError"),
        ("np.clip(u, 0.2, 0.8, min=0.5)", "ValueError"),
        ("u.clip(a_min=0.2, a_max=0.5)", "TypeError"),
        ("np.reshape(u, 4, 3)", "TypeError"),
        ("np.zeros({3: 4})", "TypeError"),
        ("{'u': u}.values()[0] + 1", "TypeError"),
    ],
)
@pytest.mark.parametrize("target", ["numba"])
def test_arguments_that_numpy_refuses_are_refused(on_reference, matches_numpy, call, error):
    matches_numpy(f"for _ in range(2):\n    v = {call}", raises=error, strict=False, u=U.reshape(3, 4))


def test_a_fallback_is_reported_with_its_line_and_the_rest_compiles(matches_numpy):
    cell = "for _ in range(3):\n    u += 1\n    v = 2 * np.sort(u) + 1\n    u[1:] = v[:-1]\n"
    report = matches_numpy(cell, strict=False, u=U)
    (fallback,) = report.fallbacks
    assert (fallback.line, fallback.reason) == (3, "np.sort has no compiled form")
    assert 0 < fallback.seconds < report.run_seconds
    assert {line for kernel in report.kernels for line in kernel.lines} == {2, 3, 4}
    assert report.steps == 3
    assert "    v = 2 * np.sort(u) + 1\n            ^^^^^^^^^^\n" in str(report)


@pytest.mark.parametrize(
    "cell",
    [
        "v = np.clip(small, -1, 300)",
        "g = (np.sort(x) for x in (u, u))\nv = next(g)",
        "import contextlib\nwith contextlib.nullcontext(np.sort(u)): pass",
        "class A:\n  def f(self): super().__init__(); self.d['u'].sort()\na = A(); a.d = {'u': u}; a.f()",
        "v = np.random.default_rng(0).permutation(3)",
    ],
)
def test_no_array_work_goes_unreported(matches_numpy, cell):
    assert matches_numpy(cell, strict=False, u=U, small=np.ones(3, np.uint8)).fallbacks


def test_strict_raises_there_and_keeps_what_came_before():
    namespace = {"np": np, "u": np.zeros(3)}
    with pytest.raises(
        stencil_nb.CompileError, match=r"line 2 would run in NumPy: u\.sort has no compiled form"
    ):
        run("u += 1\nu.sort()\nu += 1", namespace, strict=True)
    assert namespace["u"].tolist() == [1, 1, 1]


def test_errstate_raise_runs_in_numpy(matches_numpy):
    cell = (
        "with np.errstate(divide='raise'):\n    for _ in range(2):\n        u += 1\n        v = 1 / (u - 2)"
    )
    matches_numpy(cell, strict=False, raises="FloatingPointError", u=np.zeros(3))


def test_an_exception_is_raised_on_the_users_line():
    cell = "def step(u, n):\n    u += 1\n    u[n] = 0\nfor n in range(9):\n    step(u, n)\n"
    with pytest.raises(IndexError) as caught:
        run(cell, {"u": np.zeros(4)})
    frames = traceback.extract_tb(caught.tb)[-2:]
    assert [(frame.lineno, frame.name, frame.line) for frame in frames] == [
        (5, "<module>", "step(u, n)"),
        (3, "step", "u[n] = 0"),
    ]


@pytest.mark.parametrize(
    "cell",
    [
        "for n in range(3):\r\n\tΔ = u * n  # \x0c\u2028 '''\r\n\tu += Δ\r\n",
        "i = j = view = tasks = u + 1\nadd = i * view",
    ],
)
def test_users_text_stays_text(matches_numpy, cell):
    compile(matches_numpy(cell, u=U).source("numba"), "listing", "exec")


def test_a_fault_in_the_compiler_costs_nothing(monkeypatch, fresh_sites):
    monkeypatch.setattr("stencil_nb.runtime.dispatch.lowering.run_passes", lambda *_: 1 / 0)
    namespace = {"u": np.zeros(3)}
    report = run("for _ in range(3): u += 1", namespace)
    assert namespace["u"].tolist() == [3, 3, 3]
    assert "a fault in stencil_nb (ZeroDivisionError" in report.fallbacks[0].reason
    with pytest.raises(stencil_nb.CompileError, match="a fault in stencil_nb"):
        run("for _ in range(3): u += 1", namespace, strict=True)


def test_editing_a_helper_takes_effect():
    namespace = {"u": np.zeros(3)}
    for helper, total in (
        ("def f(x): return x + 1", 2),
        ("def f(x): return x + 5", 12),
        ("f = lambda x: x * 2", 48),
    ):
        run(helper, namespace)
        run("for _ in range(2): u = f(u)", namespace, strict=True)
        assert namespace["u"][0] == total


def test_a_module_edited_on_disk_runs_its_loaded_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "edited_helper.py"
    path.write_text("def f(x):\n    return x + 1\n")
    module = importlib.import_module("edited_helper")
    path.write_text("def f(x):\n    return x + 100\n")
    namespace = {"u": np.zeros(3), "m": module}
    report = run("u = m.f(u)", namespace)
    assert namespace["u"][0] == 1
    assert [fallback.reason for fallback in report.fallbacks] == ["f has changed on disk since it was loaded"]
    importlib.reload(module)
    run("u = m.f(u)", namespace, strict=True)
    assert namespace["u"][0] == 101


def test_the_same_cell_with_other_aliasing(matches_numpy):
    cell = "for _ in range(2):\n    a[1:] = b[:-1] + 1"
    for setup in (
        "a, b = u[:6], u[6:]",
        "a = b = u",
        "a, b = u[2:8], u[:6]",
        "a, b = u[:6], u[1:7]",
        "a, b = u[::2], u[1::2]",
    ):
        matches_numpy(cell, setup, u=U)


def test_nothing_keeps_the_users_arrays_alive():
    import gc
    import weakref

    namespace = {"u": np.zeros(30)}
    run("def f(x): return x + u\nfor _ in range(3):\n    v = f(u)\n    id(0)", namespace)
    held = [weakref.ref(namespace[name]) for name in "uv"]
    del namespace
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_a_functions_temporaries_are_never_stored():
    @stencil_nb.stencil(target="numba", strict=True)
    def diffuse(u, steps):
        for _ in range(steps):
            flux = u[1:] - u[:-1]
            flux *= 0.1
            u[1:-1] += flux[1:] - flux[:-1]

    got, want = U**2, U**2
    diffuse(got, 5)
    diffuse.__wrapped__(want, 5)
    assert np.array_equal(got, want)
    assert "flux" not in diffuse.report.source("ir").rpartition("output")[2]


@pytest.mark.parametrize(
    ("body", "after"),
    [
        ("w = u * 2; u += w", "return w"),
        ("w = u * 2; u += w", "return (lambda: w)()"),
        ("w = u * 2; v = w; u += 1", "return v"),
        ("u += w; w = u * 2", "return u"),
        ("w = w + u; u += w", "return u"),
        ("w, u[:] = u * 2, w; u += 1", "return u"),
        ("w = u * 2; u += w", "w += 1"),
    ],
)
def test_a_functions_variable_is_kept_if_anything_can_read_it(matches_numpy, body, after):
    """The prints make Python take some iterations, which needs what the compiled ones left."""
    lines = ["def go(u, w):", "    for n in range(9):", "        if n % 4 == 3: print(n)"]
    cell = "\n".join([*lines, f"        {body}", f"    {after}", "result = go(u, u + 1)"])
    matches_numpy(cell, u=U)


def test_a_fault_in_an_analysis_is_reported(monkeypatch, fresh_sites):
    monkeypatch.setattr("stencil_nb.runtime.dispatch.lowering.run_passes", lambda *_: 1 / 0)
    report = run("for _ in range(3): u += 1", {"u": np.zeros(3)}, target="numpy")
    assert "a fault in stencil_nb (ZeroDivisionError" in report.fallbacks[0].reason


def test_a_loop_that_ran_in_pieces_is_reported(matches_numpy):
    report = matches_numpy("for n in range(4):\n    u += 1\n    id(u)", u=U)
    assert [loop.line for loop in report.split_loops] == [1] and not report.fallbacks
    assert "The loop on line 1 ran in pieces, a step at a time: on line 3, id" in str(report)
    assert not matches_numpy("for n in range(9):\n    u += 1\n    if n == 4: id(u)", u=U).split_loops
