"""The checks and pictures that the lessons share."""

import base64
import io
import sys

import numpy as np
import PIL.Image
import pytest
from IPython.utils.capture import capture_output

from stencil_nb import workshop


@pytest.fixture
def output_of(run):
    run("from stencil_nb.workshop import *")

    def output_of(cell):
        with capture_output() as captured:
            run(cell)
        (output,) = captured.outputs
        return output

    return output_of


def picture(output):
    return np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(output.data["image/png"]))).convert("RGB"))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("expect_close([1, 2 + 1e-12], [1, 2], 'Hint.')", "✓ E is right. Good."),
        ("expect_close(1, 1, 'Hint.', mistakes={'Better.': 1})", "✓ E is right. Good."),
        ("expect(False, 'Hint.')", "✗ E: not yet. Hint."),
        ("expect_close([1, 2.1, 3], [1, 2, 3], 'Hint.')", "1 of 3 values is wrong, the first at [1]. Hint."),
        ("expect_close(2, 1, 'Hint.', mistakes={'Other.': 3, 'Better.': 2})", "not yet. Better."),
        ("expect_close(np.nan, 1, 'Hint.')", "holds NaN"),
        ("expect_close(1, [1, 1], 'Hint.')", "The shape is (), and should be (2,)"),
        ("expect_close(None, 1, 'Hint.')", "no answer yet"),
        ("expect_close('1', 1, 'Hint.')", "made of numbers"),
        ("missing", "have you skipped a cell?"),
        ("1 / 0", "ZeroDivisionError"),
        ("with explain(ZeroDivisionError, 'Hint.'): 1 / 0", "division by zero. Hint."),
    ],
)
def test_a_check_gives_a_verdict_and_stops_nothing(output_of, body, words):
    output = output_of(f"@check('E', 'Good.')\ndef _():\n    {body}")
    assert words in output.data["text/plain"]
    assert output.metadata["workshop"]["passed"] == words.startswith("✓")


def test_a_check_names_a_missing_answer_the_line_that_raised_and_a_stray_variable(run, output_of):
    cell = "@check('E')\ndef _(scale):\n    expect_close(scale(2), 4, 'Hint.')"
    assert "There is no `scale`" in output_of(cell).data["text/plain"]
    run("def scale(x):\n    return x[0] < 1")
    assert "<code>return x[0] &lt; 1</code>" in output_of(cell).data["text/html"]
    run("r = 3\ndef scale(x):\n    return sum(r for _ in range(x))")
    assert "`scale` reads `r`" in output_of(cell).data["text/plain"]
    run("r = 2")
    assert output_of(cell).metadata["workshop"]["passed"]


def test_counting_lines_leaves_a_debugger_in_place():
    before = sys.gettrace()
    short, long = (workshop.lines_run(lambda n: [k for k in range(n)], n) for n in (2, 20))  # noqa: C416
    assert short < long and sys.gettrace() is before


@pytest.mark.filterwarnings("error", "ignore::pyparsing.PyparsingDeprecationWarning")
@pytest.mark.parametrize("values", [[0, 0], [np.nan, np.inf], [-1e308, 1e308], [1e-320, 0], [-1e99, 2]])
@pytest.mark.parametrize("call", ["show({'a<b': [v]})", "plot({'a<b': v})", "plot({'a<b': v}, log='xy')"])
def test_what_a_wrong_answer_gives_can_be_drawn(shell, output_of, call, values):
    shell.user_ns["v"] = values
    output = output_of(call)
    assert "a<b" in output.data["text/plain"] and np.ptp(picture(output)) > 0


def test_axis_0_is_drawn_upwards_and_positive_is_red(output_of):
    pixels = picture(output_of("show({'a': [[-1, -1], [1, 1]]})")).astype(int)
    rows, columns, _ = pixels.shape
    above, below = pixels[rows // 3, columns // 3], pixels[3 * rows // 4, columns // 3]
    assert above[0] > above[2] and below[0] < below[2]


def test_the_lesson_on_jax_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ImportError, match=r"pip install.*jax"):
        workshop.need_jax()


def test_the_lesson_on_gpus_runs_with_neither_a_card_nor_a_compiler(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("shutil.which", lambda name: None)
    assert run("from stencil_nb import workshop\nworkshop.choose_gpu()") == "numba"
    assert "needs a C++ compiler" in capsys.readouterr().out
