"""A slider shows the value that is in use, and changes it only when it is told to."""

from fractions import Fraction

import numpy as np
import pytest
from panel_driver import wait_for_status, wait_until

from stencil_nb.runtime.background.slider_values import Range, parsed, spelled

LOOP = "for step in range(9):\n    u += 1\n    seen.append(k)"


def step_and_see(panel, run):
    """The value that one more step uses."""
    seen = run.player.state.namespace["seen"]
    run.step.click()
    wait_until(panel, lambda: not run.mailbox.is_expecting)
    return seen[-1]


@pytest.fixture
def slide(background):
    def slide(ends, value):
        panel, run = background(
            f"%%stencil -t numpy --slider k={ends}\n{LOOP}", u=np.zeros(2), seen=[], k=value
        )
        return panel, run, run.sliders[0]

    return slide


@pytest.mark.parametrize(
    ("ends", "value", "text"),
    [
        ("0:1.0", 0.1 + 0.2, "0.30000000000000004"),
        ("0:1.0", np.float32(0.1), "0.1"),
        ("0:1.0", 1, "1"),
        ("0:1.0", -0.0, "-0.0"),
        ("0:1", np.float64(1e300), "1e+300"),
        ("0:1", float("inf"), "inf"),
        ("1e-3:1:log", 0.0, "0.0"),
        ("0:9", np.int64(2**62 + 1), "4611686018427387905"),
        ("0:1", Fraction(1, 3), "1/3"),
    ],
)
def test_an_untouched_slider_shows_the_value_and_leaves_it_alone(slide, ends, value, text):
    panel, run, slider = slide(ends, value)
    assert slider.text == text and text in slider.stops
    used = step_and_see(panel, run)
    assert (type(used), repr(used)) == (type(value), repr(value))


@pytest.mark.parametrize(
    ("ends", "value", "typed", "expected"),
    [
        ("0:1", 0.5, "0.500000000001", 0.500000000001),
        ("0:1", 0.5, " -7e9 ", -7e9),
        ("0:1", np.float32(0.5), "0.123456789", np.float32(0.123456789)),
        ("0:1.0", 1, "0.25", 0.25),
        ("0:9", 1, "1e3", 1000),
        ("0:9", np.uint64(1), "18446744073709551615", np.uint64(2**64 - 1)),
    ],
)
def test_a_typed_value_is_used_and_shown_in_the_variables_type(slide, ends, value, typed, expected):
    panel, run, slider = slide(ends, value)
    slider.choose(typed)
    used = step_and_see(panel, run)
    assert (type(used), used) == (type(expected), expected)
    assert type(used)(slider.text) == used and slider.text in slider.stops


def test_a_refusal_keeps_the_value_and_reset_keeps_a_choice(slide):
    panel, run, slider = slide("0:9", 2)
    slider.choose("2.5")
    assert "k is unchanged: it is an integer" in slider.refusal
    assert (slider.text, step_and_see(panel, run)) == ("2", 2)
    slider.choose("3")
    run.reset.click()
    wait_for_status(panel, "Paused at step 0")
    assert (slider.text, slider.refusal, step_and_see(panel, run)) == ("3", "", 3)


@pytest.mark.parametrize(
    ("cell", "after_reset", "remedy"),
    [
        ("c = 2 * k\n{loop}", 10, "Reset runs them"),
        ("c = doubled()\n{loop}", 10, "Reset runs them"),
        ("def f(u, k):\n    c = 2 * k\n    {loop}\ndone = f(u, k)", 10, "Reset runs them"),
        ("def f(u, k):\n    c = 2 * k\n    {loop}\nf(u, k)", 10, "Reset runs them"),
        ("k = 1.0\nc = 2 * k\n{loop}", 2, "The cell sets that"),
        ("k = k * 1\nc = 2 * k\n{loop}", 2, "The cell sets that"),
        ("c = 2\n{loop}", 2, ""),
    ],
)
def test_the_lines_before_the_loop_get_a_choice_at_reset(run, background, cell, after_reset, remedy):
    run("def doubled():\n    return 2 * k")
    cell = cell.format(loop="for step in range(9): u[:] += 1; seen.append((c, k))")
    panel, steered = background(f"%%stencil -t numpy --slider k=0:9\n{cell}", u=np.zeros(2), seen=[], k=1.0)
    (slider,) = steered.sliders
    assert not slider.note
    slider.choose("5")
    assert step_and_see(panel, steered) == (2, 5)
    assert f"ran with k = 1.0. {remedy}" in slider.note if remedy else not slider.note
    steered.reset.click()
    wait_for_status(panel, "Paused at step 0")
    assert step_and_see(panel, steered) == (after_reset, 5)
    assert (slider.text, bool(slider.note)) == ("5.0", remedy == "The cell sets that")


def test_a_slider_follows_a_helper_that_sets_its_variable(run, background):
    run("def cool():\n    global k\n    k /= 2")
    cell = "%%stencil -t numpy --slider k=0:1\nfor step in range(9):\n    u += k\n    cool()"
    panel, steered = background(cell, u=np.zeros(2), k=1.0)
    steered.step.click()
    wait_until(panel, lambda: not steered.mailbox.is_expecting)
    assert steered.sliders[0].text == "0.5"


def test_the_log_switch_changes_the_stops_and_not_the_value(slide):
    panel, run, slider = slide("1e-4:1", 0.0123)
    slider._on_request({"is_logarithmic": True, "token": "a"})
    assert float(slider.stops[len(slider.stops) // 2]) == pytest.approx(0.01, rel=0.1)
    assert (slider.answered, slider.text, step_and_see(panel, run)) == ("a", "0.0123", 0.0123)


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("", float, "not a number"),
        ("0,5", float, "not a number"),
        ("nan", float, "not finite"),
        ("1e999999999", int, "beyond the range of int"),
        ("1e-400", float, "beyond the range of float"),
        ("1e39", np.float32, "beyond the range of float32"),
        ("1e-60", np.float32, "beyond the range of float32"),
        ("-1", np.uint8, "beyond the range of uint8"),
    ],
)
def test_text_that_the_type_cannot_hold_is_refused(text, kind, message):
    with pytest.raises(ValueError, match=message):
        parsed(text, kind)


@pytest.mark.parametrize(
    ("ends", "kind", "among"),
    [
        (Range(0.01, 0.2), float, ["0.05", "0.0505"]),
        (Range(-1, 1), np.float32, ["0.0", "-0.37"]),
        (Range(1, 1 + 1e-9), float, ["1.0000000005"]),
        (Range(-1.7e308, 1.7e308), float, ["0.0", "1e+308"]),
        (Range(1e-300, 1e300, True), float, []),
        (Range(1e-4, 1, True), float, ["0.001", "0.002", "0.05"]),
        (Range(-100, -0.1, True), np.float64, ["-1.0", "-20.0"]),
        (Range(1, 10**6, True), int, ["2", "3", "1000"]),
        (Range(-3, 150), np.int16, ["-2", "0", "149"]),
    ],
)
def test_each_stop_is_a_different_value_that_its_text_gives_back(ends, kind, among):
    stops = ends.stops(kind)
    texts = list(map(spelled, stops))
    assert (stops[0], stops[-1]) == (ends.low, ends.high) and 100 < len(stops) < 600
    assert [parsed(text, kind) for text in texts] == stops == sorted(set(stops))
    assert set(among) <= set(texts)
