"""Overflows, divisions by zero and invalid values warn, or raise, as they do in NumPy."""

import textwrap
import warnings

import numpy as np
import pytest
from support.oracle import prepare, run, usable

import stencil_nb

SETUP = """
u = np.random.default_rng(0).random(n)
r, land = np.arange(n) % 7.0, np.where(np.arange(n) % 5, u, np.nan)
k, pixels = np.arange(n) % 3, np.full(n, 200, np.uint8)
"""
BLOW_UP = "for step in range(2000):\n    u[1:-1] += 0.9 * (u[2:] - 2 * u[1:-1] + u[:-2])"
WARNS = {
    "a blow-up": BLOW_UP,
    "a blow-up in pieces": "for step in range(900):\n    u *= -3\n    id(0)",
    "a blow-up with temporaries": "for step in range(900):\n    w = 3 * u\n    u[1:] = w[:-1] - w[1:]",
    "a blow-up until a test fails": "while u.max() < np.inf:\n    u *= 7",
    "a late pole": "for step in range(90):\n    u[:] = 1 / (r + 40 - step)\n    u[0] = 0",
    "a root": "for step in range(9):\n    u[:] = np.sqrt(r + 5 - step)",
    "a logarithm": "for step in range(9):\n    u[:] = np.log(r + 5 - step)",
    "an exponential": "u[:] = np.exp(200 * r)",
    "a pole that np.where hides": "for step in range(3):\n    u += np.where(r > 0, 1 / r, 0)",
    "a root that np.where hides": "u[:] = np.where(r < 3, 0, np.sqrt(r - 3))",
    "an overflow that np.where hides": "u[:] = np.where(r < 3, np.exp(200 * r), 0)",
    "a new array, with no loop": "v = (1e200 * r) * (1e200 * r) + u",
    "a total, with no loop": "total = u.sum() * 1e308",
    "a pole that exp hides": "for step in range(3):\n    u += np.exp(-1 / r)",
    "a root inside tanh": "for step in range(3):\n    u += np.tanh(np.sqrt(r - 3))",
    "a conversion": "k[:] = land.astype(int)",
    "a division of integers": "for step in range(3):\n    k += 6 // (k - step)",
    "scalars that wrap": "for i in range(1, 9):\n    u[i] = pixels[i] + pixels[i - 1]",
    "a series that outgrows 64 bits": "for i in range(2, 40):\n    k[i] = k[i - 1] * 9 + k[i - 2] + 1",
    "a function of an infinity": "u[3] = np.inf\nprint(end='')\nr[:] = np.sin(u)",
    "a scalar that is only stored": "zero = r[0]\nprint(end='')\nu[:] = 1 / zero",
    "a scalar that no step changes": "zero = r[0]\nprint(end='')\nfor step in range(3):\n    u += 1 / zero",
}
SILENT = {
    "a stable run": BLOW_UP.replace("0.9", "0.4"),
    "a pole under a mask": "for step in range(5):\n    u[r > 0] = u[r > 0] / r[r > 0]",
    "a pole under a branch": "for step in range(2):\n  for i in range(n):\n    if r[i] > 0: u[i] /= r[i]",
    "NaN that is compared": "for step in range(5):\n    u[:] = np.maximum(land, 0.5 * u) + (land > 0)",
    "an overflow under a mask": "for step in range(3):\n    u[r < 3] = np.exp(200 * r[r < 3])",
    "a Python float that overflows": "x = 1e200\nfor step in range(3):\n    x *= 1e200\n    u[:] = x",
    "NaN that spreads": "for step in range(5):\n    land[1:] += land[:-1]",
    "ignored": f"with np.errstate(all='ignore'):\n{textwrap.indent(BLOW_UP, '    ')}",
}
ON_A_DEVICE = ["a blow-up", "a blow-up with temporaries", "a root", "a division of integers"]
ON_A_DEVICE += ["an exponential", "a new array, with no loop", "a total, with no loop"]


def warned(cell, target, n=40, **options):
    namespace = prepare(SETUP, n=n)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = stencil_nb.run(cell, namespace, target, strict=target != "numpy", **options)
    assert bool(report.kernels) == (target != "numpy")
    assert all(w.category is RuntimeWarning and w.filename.startswith("<stencil") for w in caught)
    return {(str(w.message), w.lineno) for w in caught}


@pytest.mark.parametrize("name", [*WARNS, *SILENT])
def test_the_words_and_lines_are_numpys(name):
    cell = (WARNS | SILENT)[name]
    expected = warned(cell, "numpy")
    assert bool(expected) == (name in WARNS)
    if name == "a blow-up in pieces":  # Each overflow is at the one operation, so its words are sure.
        assert expected == {("overflow encountered in multiply", 2)}
    assert warned(cell, "numba") == expected


@pytest.mark.parametrize("name", [*ON_A_DEVICE, "a stable run", "NaN that spreads", "ignored"])
def test_on_a_device(name, device_target):
    cell = (WARNS | SILENT)[name]
    assert warned(cell, device_target) == warned(cell, "numpy")


@pytest.mark.parametrize("head", ["", "for step in range(3): "])
def test_the_unwritten_part_of_a_result_is_no_sign_on_a_device(head, device_target, monkeypatch):
    monkeypatch.setattr("stencil_nb.runtime.session.float_warnings._LONGEST_REPLAY", 0)
    assert warned(f"{head}v = np.empty(n); v[1:] = 2 * u[1:]", device_target) == set()


def kinds(found):
    return {message.partition(" encountered")[0] for message, _ in found}


@pytest.mark.parametrize("name", [*WARNS, *SILENT])
def test_without_a_checkpoint_the_kinds_are_numpys(name, monkeypatch, eager_threads):
    monkeypatch.setattr("stencil_nb.runtime.session.float_warnings._FREE_BYTES", 0)
    monkeypatch.setattr("stencil_nb.runtime.session.float_warnings._WORK_PER_BYTE", 10**9)
    cell = (WARNS | SILENT)[name]
    assert kinds(warned(cell, "numba", threads=2)) == kinds(warned(cell, "numpy"))


@pytest.mark.parametrize("name", [*WARNS, "a stable run", "a pole under a mask"])
@pytest.mark.parametrize(
    "context", ["warnings.catch_warnings(action='error')", "np.errstate(all='raise', under='ignore')"]
)
@pytest.mark.parametrize("target", ["numba"])
def test_an_error_stops_on_numpys_line_and_step(name, context, matches_numpy, on_reference):
    cell = f"import warnings\nwith {context}:\n{textwrap.indent((WARNS | SILENT)[name], '    ')}"
    error = "RuntimeWarning" if "warnings" in context else "FloatingPointError"
    matches_numpy(cell, SETUP, n=40, raises=error if name in WARNS else None, strict=False)


@pytest.mark.parametrize(
    "step",
    [
        "u *= 1e30",
        "w = u * 1e30; u[1:] = w[1:] * 1e-20; u[0] *= 1e29",
        "u[:] = np.where(u < 0, u * 1e200, u * 1e9)",
    ],
)
def test_an_error_in_work_that_nothing_uses_is_raised_too(step, matches_numpy):
    cell = f"with np.errstate(over='raise'):\n    for step in range(99):\n        {step}"
    matches_numpy(cell, SETUP, n=40, raises="FloatingPointError", strict=False)


@pytest.mark.parametrize(
    "cell",
    [
        "t = u / r; t[:] = 3; u += t",
        "t = r * 1e308; t[:] = 3; u += t",
        "t = r * 1e308\nfor i in range(n): t[i] = 3\nu += t",
        "for i in range(n):\n    t = r * 1e308; t[:] = 1; u[i] = t[i]",
        "u[:] = r * 1e308; u[:] = 2",
        "for step in range(3):\n    u[:] = r * factors[step]",
        "for step in range(3):\n    total = (r * factors[step]).sum()",
        "for _ in range(2):\n    for step in range(3): u[1:] = u[:-1] + r[1:] * factors[step]; u[:] = r",
    ],
)
@pytest.mark.parametrize("target", ["numba", "jax:cpu", "cupy:emulated"])
def test_an_error_in_a_value_that_is_overwritten_is_raised_too(cell, target, matches_numpy):
    usable(target)
    cell = f"with np.errstate(all='raise', under='ignore'):\n{textwrap.indent(cell, '    ')}"
    factors = np.array([1, 1e308, 1])
    matches_numpy(cell, SETUP, n=40, factors=factors, raises="FloatingPointError", strict=False)


def test_a_stencil_still_compiles_on_a_device_when_errors_raise(device_target, matches_numpy):
    cell = f"with np.errstate(over='raise'):\n{textwrap.indent(BLOW_UP.replace('2000', '9'), '    ')}"
    matches_numpy(cell, SETUP, n=40, target=device_target)


def test_false_flags_in_every_step_do_not_hide_a_later_error():
    cell = "for step in range(400):\n    u[:] = np.where(land > 0, 1, 0) + np.sqrt(r + 300 - step)"
    assert warned(cell, "numba") == warned(cell, "numpy") != set()


def test_nans_that_are_overwritten_do_not_hide_an_error(device_target):
    cell = "for step in range(900):\n    u *= 3\n    history[step] = u"
    namespace = prepare(SETUP, n=40, history=np.full((900, 40), np.nan))
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        run(cell, namespace, target=device_target)
    assert np.isinf(namespace["u"]).any() and np.isfinite(namespace["history"][: namespace["step"]]).all()


def test_a_stable_run_compiles_when_warnings_are_errors():
    with warnings.catch_warnings(action="error"):
        report = run(SILENT["a stable run"], prepare(SETUP, n=40), strict=True)
    assert report.steps == 2000 and report.kernels and not report.split_loops


def test_a_filter_for_other_warnings_changes_nothing():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="Mean of empty")
        warnings.filterwarnings("error", category=DeprecationWarning)
        assert not stencil_nb.runtime.session.error_state.error_state().can_raise
        warnings.filterwarnings("error", message="overflow")
        assert stencil_nb.runtime.session.error_state.error_state().can_raise


def test_underflow_is_left_to_numpy(matches_numpy):
    cell = "with np.errstate(under='raise'):\n    for step in range(99): u *= 1e-9"
    matches_numpy(cell, SETUP, n=40, raises="FloatingPointError", strict=False)


def test_a_warning_in_every_step_does_not_keep_the_loop_in_numpy():
    cell = "for step in range(5000):\n    u += np.where(r > 0, 1 / r, 0)"
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in divide") as caught:
        run(cell, prepare(SETUP, n=40), strict=True)
    assert len(caught) < 100


def test_a_function_warns_in_every_call():
    @stencil_nb.stencil(target="numba", strict=True)
    def invert(u):
        u[:] = 1 / u

    for _ in range(100):
        with pytest.warns(RuntimeWarning, match="divide by zero encountered in divide"):
            invert(np.arange(9.0))


@pytest.mark.parametrize("cell", [BLOW_UP, f"{BLOW_UP}\n    id(0)"])
def test_the_default_filter_shows_each_warning_once(cell):
    def shown(target):
        with warnings.catch_warnings(record=True, action="default") as caught:
            stencil_nb.run(cell, prepare(SETUP, n=40), target)
        return sorted(str(w.message) for w in caught)

    assert shown("numba") == shown("numpy") != []
