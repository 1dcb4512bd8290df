"""NumPy is the expected value of every test: run a cell both ways and compare all that can be seen."""

import contextlib
import functools
import io
import itertools
import operator
import os
import re
import types
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.xla_rounding import approximate_programs

import stencil_nb
from stencil_nb.runtime import cell as cells
from stencil_nb.runtime.launch import start
from stencil_nb.runtime.rewrite import functions
from stencil_nb.runtime.session.targets import resolve

ROOT = Path(__file__).parents[2]
ON_A_GPU = ["cupy", "jax:gpu"]
MARKER = re.compile(r"^# %% stencil(.*)\n", re.MULTILINE)
FLOAT_ERRORS = "overflow", "divide by zero", "invalid value"
OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, np.ufunc, type(np.roll))


run = functools.partial(stencil_nb.run, target="numba")
"""A named target always compiles, where the default would leave small cells to NumPy."""


def forget_sites():
    cells._prepare.cache_clear()
    functions._rewritten.cache_clear()


def usable(name):
    """The target's name. The test is skipped if it is missing, except in CI."""
    try:
        resolve(name)
    except ValueError as reason:
        if os.environ.get("CI") and name not in ON_A_GPU:
            raise
        pytest.skip(str(reason))
    return name


def read_case(path):
    """A cell file is set-up code, then `# %% stencil [strict] [rtol=R] [raises=NAME]`, then the cell."""
    setup, options, cell = MARKER.split(path.read_text(encoding="utf-8"))
    return setup, cell, dict(word.partition("=")[::2] for word in options.split())


def prepare(setup, filename=None, **variables):
    """A namespace in which `setup` has run, with its source where the compiler can read it."""
    namespace = {"__name__": "__main__", "np": np, **variables}
    if filename:
        exec(compile(setup, str(filename), "exec"), namespace)
    else:
        stencil_nb.run(setup, namespace, target="numpy")
    return namespace


def leaves(name, value, depth=0):
    if isinstance(value, np.ndarray | np.generic | int | float | complex | str | slice | range | None):
        yield name, value
    elif depth < 4 and isinstance(value, list | tuple | dict):
        yield name, f"<{type(value).__name__} of {len(value)}>"
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{name}[{key!r}]", item, depth + 1)
    elif isinstance(value, OPAQUE) or not hasattr(value, "__dict__"):
        yield name, f"<{type(value).__name__}>"
    elif depth < 4:
        yield from leaves(f"vars({name})", vars(value), depth + 1)


def variables(namespace, prefix=""):
    named = (item for item in namespace.items() if not item[0].startswith("__"))
    return dict(leaf for name, value in named for leaf in leaves(prefix + name, value))


def observe(namespace, execute, on_warning="always"):
    before = variables(namespace, "former ")  # The cell must update these in place, or leave them alone.
    printed, result, error = io.StringIO(), None, None
    with contextlib.redirect_stdout(printed), warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter(on_warning, RuntimeWarning)
        try:
            result = execute(namespace)
        except Exception as raised:
            error = raised
    warned = {kind for w in caught for kind in FLOAT_ERRORS if kind in str(w.message).partition(" in ")[0]}
    return before | variables(namespace), printed.getvalue(), error, result, warned


def assert_same_warnings(want, got, results, on_a_device):
    """NumPy also warns of values that nothing uses, and a device sees only those that stay."""
    allowed = set(FLOAT_ERRORS) if want and on_a_device else want  # A device cannot tell the kinds apart.
    assert got <= allowed, f"warned of {got}, and NumPy of {want}"
    floats = [v for v in results.values() if isinstance(v, np.ndarray | np.inexact) and v.dtype.kind in "fc"]
    must_warn = bool(want) and not all(np.isfinite(v).all() for v in floats)
    assert bool(got) >= must_warn, f"NumPy warned of {want}"


def assert_same_value(name, want, got, rtol, layouts=True, on_xla=False):
    assert type(got) is type(want), f"{name} is a {type(got).__name__}, not a {type(want).__name__}"
    if not isinstance(want, np.ndarray | np.generic | float | complex):
        assert got == want, f"{name} is {got!r}, not {want!r}"
        return
    if isinstance(want, np.ma.MaskedArray):
        assert np.array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(want)), name
    want, got = np.asarray(want), np.asarray(got)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), name
    assert got.flags.writeable == want.flags.writeable, name
    if want.size and layouts:
        strides = [[s for s, n in zip(a.strides, a.shape, strict=True) if n > 1] for a in (got, want)]
        assert strides[0] == strides[1], f"{name} is laid out differently"
    if (rtol or on_xla) and want.dtype.kind in "fc":
        # XLA's sums and functions are not Numba's, which a test's own tolerance is for.
        scale, eps = np.abs(want[np.isfinite(want)]).max(initial=0), np.finfo(want.dtype).eps * on_xla
        allowed = max(rtol * scale, 500 * eps * scale, 4 * eps)
        np.testing.assert_allclose(got, want, rtol=0, atol=allowed, err_msg=name)
    else:
        np.testing.assert_array_equal(got, want, err_msg=name)


def assert_matches(cell, make_namespace, **options):
    """Returns the report, unless the cell raises. `raises=...` accepts whatever NumPy does.

    A step that may warn is replayed in NumPy, so such a cell also runs without warnings, to test its kernels.
    """
    with mock.patch.object(start, "replay", wraps=start.replay) as replay:
        report = _assert_matches(cell, make_namespace, **options)
    if replay.called:
        _assert_matches(cell, make_namespace, **options | {"on_warning": "ignore"})
    return report


def _assert_matches(
    cell,
    make_namespace,
    *,
    rtol=0,
    raises=None,
    strict=True,
    target="numba",
    on_warning="always",
    **options,
):
    want, said, error, _, warned = observe(
        make_namespace(), lambda namespace: exec(cell, namespace), on_warning
    )
    if raises is not ...:
        assert (type(error).__name__ if error else None) == raises, f"NumPy gave {error!r}"
    with approximate_programs(target) as approximate:
        got, printed, raised, report, our_warnings = observe(
            make_namespace(),
            lambda namespace: stencil_nb.run(cell, namespace, target, strict=strict, **options),
            on_warning,
        )
    if (type(raised), str(raised)) != (type(error), str(error)):
        raise AssertionError(f"raised {raised!r}, not {error!r}") from raised
    assert printed == said
    assert got.keys() == want.keys()
    for name in want:
        assert_same_value(name, want[name], got[name], rtol, on_xla=bool(approximate))
    assert_same_warnings(warned, our_warnings, want, target.startswith("jax") or "cupy" in target)
    arrays = [name for name in want if isinstance(want[name], np.ndarray)]
    for a, b in itertools.combinations(arrays, 2):
        for related in (operator.is_, np.shares_memory):
            assert related(got[a], got[b]) == related(want[a], want[b]), f"{related.__name__}({a}, {b})"
    if report:
        assert not any("a fault in stencil_nb" in fallback.reason for fallback in report.fallbacks), report
    return report
