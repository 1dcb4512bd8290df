"""SciPy's filters and NumPy's convolutions, as stencils."""

import pytest
from support.generators.filter_calls import MODES, FilterCall
from support.oracle import usable
from support.random_programs import seeds

pytest.importorskip("scipy")

SETUP = """
import scipy.ndimage
from scipy import ndimage, signal
from scipy.ndimage import laplace as second_derivatives
rng = np.random.default_rng(0)
u, v, x = rng.random((14, 19)), rng.random((14, 19)), rng.random(40)
cross = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
w = rng.random((3, 3))
"""


ONE_TARGET = pytest.mark.parametrize("target", ["numba"])


def repeated(line):
    return f"for n in range(3):\n    {line}\n"


@pytest.mark.parametrize("seed", range(100))
@ONE_TARGET
def test_random_calls_on_the_reference(on_reference, matches_numpy, seed):
    call = FilterCall(seed)
    matches_numpy(call.cell, call.setup, rtol=0 if call.is_exact else 1e-6)


@pytest.mark.parametrize("seed", seeds(range(1000, 1016), range(1016, 1100)))
def test_random_calls(matches_numpy, seed):
    call = FilterCall(seed)
    matches_numpy(call.cell, call.setup, rtol=0 if call.is_exact else 1e-6)


@pytest.mark.parametrize("mode", MODES[:5])
def test_a_narrow_filter_needs_no_padded_copy(matches_numpy, eager_threads, mode):
    cell = repeated(f"u += 0.1 * ndimage.laplace(u, mode={mode!r}, cval=0.5)")
    report = matches_numpy(cell, SETUP + "u = rng.random((70, 33))", threads=2)
    assert report.source("ir").count("allocate") == 1  # As for any update from an array's own neighbours.


@ONE_TARGET
def test_filters_on_a_device(matches_numpy, device_target):
    cell = """
        for n in range(3):
            u += 0.1 * ndimage.convolve(v, cross, mode="nearest")
            v = ndimage.gaussian_filter(u, 0.6, mode="wrap") - ndimage.maximum_filter(u, 3)
    """
    matches_numpy(cell, SETUP, target=device_target)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_game_of_life(matches_numpy, dtype):
    cell = """
        for n in range(5):
            count = ndimage.convolve(alive, ring, mode="wrap")
            alive = ((count == 3) | (alive == 1) & (count == 2)).astype(alive.dtype)
    """
    matches_numpy(
        cell, SETUP + f"alive = (u > 0.6).astype({dtype!r}); ring = np.ones((3, 3), int); ring[1, 1] = 0"
    )


@pytest.mark.parametrize(
    "line",
    [
        "u += 0.1 * second_derivatives(u)",
        "u += 0.1 * scipy.ndimage.laplace(input=u)",
        "u = ndimage.correlate(u, np.ones((3, 3)) / 9, mode='constant', cval=n)",
        "u = ndimage.correlate(u, [[0, n, 0], [1, 1, 1]])",
        "u = ndimage.correlate(u, w); w[n] = 0",
        "x = ndimage.convolve1d(x, w[0]); w[0, 2] = (1 - 2 * n) * w[0, 0]",
        "v = ndimage.convolve(u > 0.5, cross, output=int) + u",
        "u[1:-1, 1:-1] += 0.1 * signal.convolve2d(u, cross, 'valid')",
        "u -= ndimage.minimum_filter(u, footprint=cross)",
        "u += ndimage.maximum_filter(u, footprint=[[True, True]], mode=['wrap', 'nearest'])",
        "v = ndimage.binary_dilation(u > 0.9); u += 0.01",
        "v = ndimage.binary_erosion((4 * u).astype(int).T, iterations=2, border_value=1); u += 0.01",
        "v = ndimage.binary_dilation(u > 0.9, [[1, 1, 0, 0, 0]], 2)",
        "v = ndimage.binary_erosion(u > 0.2, w > 0.5)",
        "u = ndimage.median_filter(u.T, size=3, mode='wrap')",
        "u -= ndimage.grey_erosion(u, footprint=cross); v = ndimage.binary_closing(u > 0.2)",
        "u = ndimage.convolve(u, v, mode='wrap') / 100",
        "u = signal.convolve2d(u, v, mode='same') / 100",
        "u -= ndimage.gaussian_filter(u, (1, 30))",
        "u -= signal.fftconvolve(u.T, w, 'same').T / 9; v -= signal.convolve(v, cross, mode='same')",
        "u[3, 3] = np.inf; v = ndimage.correlate(u, abs(cross) % 2)",
    ],
)
@ONE_TARGET
def test_ways_of_calling(on_reference, matches_numpy, line):
    matches_numpy(repeated(line), SETUP)


@ONE_TARGET
@pytest.mark.parametrize(
    "kernel", ["cross", "cross.T[::-1]", "np.array([[0, 3, 0], [3, -4, 3], [0, 3, 0]]) / 4"]
)
def test_the_zeros_of_a_kernel_cost_nothing(on_reference, matches_numpy, kernel):
    report = matches_numpy(repeated(f"v += ndimage.convolve(u, {kernel}, mode='wrap')"), SETUP)
    assert report.source("ir").count("u[") == 5


@ONE_TARGET
@pytest.mark.parametrize("where", ["numba", "cupy:emulated"])
def test_a_kernel_that_changes_between_launches(matches_numpy, where):
    loop = "for n in range(3): u[:] = ndimage.correlate(u, w)"
    cell = f"def blur():\n    {loop}\nblur()\nfor n in range(2): w[n] = 0\nblur()\nw += 1\nblur()"
    matches_numpy(cell, SETUP, target=usable(where))


@pytest.mark.parametrize("name", ["uniform", "minimum", "maximum"])
def test_scipy_runs_the_steps_in_which_a_window_meets_a_nan(matches_numpy, name):
    cell = repeated(f"v = ndimage.{name}_filter(u, 3); u[5, 4 * n] = np.nan")
    matches_numpy(cell, SETUP, strict=False, rtol=1e-15)


def test_an_overflow_inside_a_filter_does_not_warn(matches_numpy):
    matches_numpy(repeated("u[:] = ndimage.correlate(u, w)"), SETUP + "u = np.ones((500, 500)); w *= 1e200")


@pytest.mark.parametrize(
    ("line", "raises"),
    [
        ("ndimage.laplace(u, output=u)", None),
        ("ndimage.correlate1d(x[1:], [1, 2, 1], output=x[:-1])", None),
        ("v = ndimage.convolve(u > 0.5, abs(cross)).view('u1')", None),
        ("v = ndimage.gaussian_filter(u, 5)", None),
        ("v = ndimage.gaussian_filter(u, n + 0.5)", None),
        ("v = ndimage.minimum_filter((9 * u).astype(int), 3, mode='constant', cval=0.5)", None),
        ("v = signal.convolve2d(w, u, 'valid')", None),
        ("v = np.convolve(x, [np.inf, 1, 1])", None),
        ("v = ndimage.laplace(u, mode='round')", "RuntimeError"),
        ("v = ndimage.convolve(u, w, origin=2)", "ValueError"),
        ("v = ndimage.convolve(u, w[0])", "RuntimeError"),
        ("v = ndimage.sobel(u, output=x)", "RuntimeError"),
        ("v = ndimage.uniform_filter1d(u, 0)", "RuntimeError"),
        ("v = ndimage.gaussian_filter1d(u, 1, radius=-1)", "ValueError"),
    ],
)
@ONE_TARGET
def test_corners_and_errors_are_scipys(on_reference, matches_numpy, line, raises):
    matches_numpy(repeated(f"u += 1; {line}"), SETUP, strict=False, raises=raises)


def test_widths_in_an_array(matches_numpy):
    setup = "from scipy import ndimage\nu, spacing = np.eye(20, 30), np.array([1, 2.0])"
    assert not matches_numpy(
        "for n in range(3): u = ndimage.gaussian_filter(u, 1 / spacing)", setup
    ).split_loops
