"""What is drawn for an array, and for a run's throughput."""

import numpy as np
import pytest

from stencil_nb.runtime.session.report import Report
from stencil_nb.widgets.drawing.colours import Scale
from stencil_nb.widgets.sampling.fields import MAX_CURVE_POINTS, MAX_IMAGE_SIDE, Cut, Unplottable, sample
from stencil_nb.widgets.sampling.history import MAX_BYTES, History, Moment, Plot
from stencil_nb.widgets.sampling.placement import Placement, Ruler
from stencil_nb.widgets.sampling.throughput import MAX_POINTS, ThroughputHistory


def test_a_short_line_is_a_copy_of_every_value():
    u = np.array([3.0, 1.0, 2.0])
    curve = sample("u", u)
    u[:] = 0
    assert (curve.indices.tolist(), curve.values.tolist()) == ([0, 1, 2], [3, 1, 2])
    assert (curve.low, curve.high) == (1, 3)


@pytest.mark.parametrize("length", [MAX_CURVE_POINTS + 1, 100_003])
def test_a_long_line_keeps_its_spikes(length):
    u = np.zeros(length)
    u[1001], u[-1] = 5, -7
    curve = sample("u", u)
    assert len(curve.values) == len(curve.indices) <= MAX_CURVE_POINTS
    assert (curve.values.min(), curve.values.max(), curve.length) == (-7, 5, length)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_one_nan_in_a_long_line_is_seen(dtype):
    u = np.ones(100_000, dtype)
    u[777] = np.nan
    curve = sample("u", u)
    assert np.isnan(curve.values).sum() == 2
    assert "not finite" in curve.caption


def test_a_large_image_is_reduced_and_keeps_its_edges():
    u = np.zeros((1001, 20))
    u[-1] = 1
    image = sample("u", u)
    assert (image.shape, image.values.shape) == ((1001, 20), (MAX_IMAGE_SIDE, 20))
    assert (image.values[0, 0], image.values[-1, 0]) == (0, 1)


@pytest.mark.parametrize(
    ("shape", "caption"),
    [
        ((5, 3, 4), "u[2, :, :]"),
        ((2, 7, 3, 4), "u[1, 3, :, :]"),
        ((3, 4, 1), "u[:, :, 0]"),
        ((6, 1), "u[:, 0]"),
    ],
)
def test_the_caption_is_the_slice_that_is_drawn(shape, caption):
    u = np.arange(np.prod(shape)).reshape(shape)
    drawn, expected = sample("u", u), eval(caption)
    assert (drawn.caption, drawn.low, drawn.high) == (caption, expected.min(), expected.max())


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize(
    "values",
    [
        [0, 0, 0, 0],
        [1e20] * 4,
        [np.nan] * 4,
        [np.inf, -np.inf, np.nan, 1],
        [-1.7e308, 1.7e308, 0, 0],
        [0, 5e-324, 0, 0],
        [True, False, True, True],
        np.array([-128, 127, 0, 0], np.int8),
        np.ones(4, ">f4"),
    ],
)
def test_any_numbers_get_a_finite_range(values, shape):
    with np.errstate(all="raise"):
        drawn = sample("u", np.reshape(values, shape))
    assert 0 < drawn.high - drawn.low < np.inf


def test_values_that_are_missing_get_their_own_colour():
    u = np.ma.array([[0, np.nan, 4], [np.inf, 2, 99]], mask=[[0, 0, 0], [0, 0, 1]])
    image = sample("u", u)
    np.testing.assert_array_equal(image.true_values(), [[0, np.nan, 4], [np.nan, 2, np.nan]])
    assert "not finite" in image.caption
    assert np.isinf(u[1, 0])


def test_a_complex_field_shows_its_magnitude():
    curve = sample("psi", np.array([3 + 4j, 1j]))
    assert (curve.caption, curve.values.tolist()) == ("|psi|", [5, 1])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, 2], "type list"),
        (np.array(["a"]), "dtype <U1"),
        (np.zeros((0, 3)), "nothing"),
        (np.array(1), "nothing"),
    ],
)
def test_what_cannot_be_drawn_says_why(value, message):
    with pytest.raises(Unplottable, match=message):
        sample("u", value)


def history_of(totals):
    history = ThroughputHistory()
    for steps, gigabytes, seconds in totals:
        history.record(Report("numba", steps=steps, effective_bytes=gigabytes * 10**9, run_seconds=seconds))
    return history.points()[:2]


def test_throughput_is_taken_between_frames_and_leaves_out_set_up():
    steps, rates = history_of([(0, 0, 5.0), (10, 4, 6.0), (20, 8, 8.0), (20, 8, 8.5)])
    assert (steps.tolist(), rates.tolist()) == ([10, 20], [4, 2])


def test_a_long_history_stays_bounded_and_spans_the_run():
    steps, rates = history_of((n, 3 * n, float(n)) for n in range(1, 10_001))
    assert MAX_POINTS // 2 <= len(steps) < MAX_POINTS
    assert steps[0] < 200 < 9_900 < steps[-1]
    np.testing.assert_allclose(rates, 3)


def test_any_slice_of_a_solid():
    u = np.arange(60).reshape(3, 4, 5)
    image = sample("u", u, Cut(axis=1, index=3))
    assert (image.caption, image.axes) == ("u[:, 3, :]", (0, 2))
    np.testing.assert_allclose(image.true_values(), u[:, 3], rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "scale"), [([-1, 3], (-3, 3, True)), ([-1e-9, 3], (-1e-9, 3, False)), ([0, 0], (-1, 1, False))]
)
def test_a_signed_field_gets_a_scale_about_zero(values, scale):
    assert Scale.of(sample("u", np.array(values))) == Scale(*scale)


def test_the_history_of_frames_is_bounded_and_spans_the_run():
    history, image = History(), sample("u", np.zeros((384, 384)))
    for step in range(1000):
        history.record(Moment(step, [Plot(image, Placement(Ruler("", 384), Ruler("", 384)))]))
    steps = [moment.step for moment in history.moments]
    assert (steps[0], steps[-1]) == (0, 999) and max(np.diff(steps)) <= 32
    assert sum(moment.size for moment in history.moments) <= MAX_BYTES
