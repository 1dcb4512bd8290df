"""The checks and pictures that the lessons share."""

import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from IPython.utils.capture import capture_output

MODULE = Path(__file__).parents[2] / "notebooks" / "workshop.py"


@pytest.fixture
def output_of(shell, run):
    shell.user_ns.update(runpy.run_path(str(MODULE)))

    def output_of(cell):
        with capture_output() as captured:
            run(cell)
        (output,) = captured.outputs
        return output

    return output_of


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("expect_close([1, 2 + 1e-12], [1, 2], 'Hint.')", "✓ E is right. Good."),
        ("expect(False, 'Hint.')", "✗ E: not yet. Hint."),
        ("expect_close([1, 2.1, 3], [1, 2, 3], 'Hint.')", "1 of 3 values are wrong, the first at [1]. Hint."),
        ("expect_close(np.nan, 1, 'Hint.')", "holds NaN"),
        ("expect_close(1, [1, 1], 'Hint.')", "The shape is (), and should be (2,)"),
        ("expect_close(None, 1, 'Hint.')", "no answer yet"),
        ("missing", "Have you run the cells above"),
        ("1 / 0", "raised ZeroDivisionError"),
    ],
)
def test_a_check_gives_a_verdict_and_stops_nothing(output_of, body, words):
    output = output_of(f"with check('E', 'Good.'):\n    {body}")
    assert words in output.data["text/plain"]
    assert output.metadata["workshop"]["passed"] == words.startswith("✓")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("values", [[0, 0], [3, 3], [np.nan, np.inf], [-1e308, 1e308], [1e-320, 0], [-1, 2]])
@pytest.mark.parametrize("call", ["show({'a<b': [v]})", "plot({'a<b': v})", "plot({'a<b': v}, log='xy')"])
def test_what_a_wrong_answer_gives_can_be_drawn(shell, output_of, call, values):
    shell.user_ns["v"] = values
    picture = ElementTree.fromstring(output_of(call).data["text/html"])
    assert "a<b" in picture.itertext()
    assert not any("nan" in element.get("points", "") + element.get("y", "") for element in picture.iter())


def test_the_lesson_on_jax_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ModuleNotFoundError, match="%pip install jax"):
        runpy.run_path(str(MODULE))["need_jax"]()
