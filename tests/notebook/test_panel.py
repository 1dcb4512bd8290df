"""The Python side of `--live`."""

import html
import re

import ipywidgets
import numpy as np
import pytest

from stencil_nb.widgets.listing import Listing
from stencil_nb.widgets.panel import Panel

COUNT = "for step in range(5):\n    u += 1\n"


def open_widgets():
    return list(ipywidgets.widgets.widget._instances.values())


def open_panels():
    return [widget for widget in open_widgets() if isinstance(widget, Panel)]


@pytest.fixture(autouse=True)
def close_widgets_afterwards():
    yield
    ipywidgets.Widget.close_all()


@pytest.fixture
def live(run, as_notebook):
    """Run a cell in a notebook, and return its panel."""

    def live(cell, **variables):
        run(cell, **variables)
        return open_panels()[-1]

    return live


def plotted(frame):
    return np.frombuffer(frame["models"]["source"]["data"]["y"]["bytes"]).tolist()


def text_of(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def test_the_panel_ends_on_the_final_state(shell, live):
    panel = live(f"%%stencil --live u v -o report\n{COUNT}u *= 2", u=np.zeros(3), v=np.eye(4))
    line, image, throughput = panel.board.frames
    assert [frame["figure"] for frame in panel.board.frames] == ["curve", "image", "throughput"]
    assert plotted(line) == [10, 10, 10]
    assert image["models"]["colour_bar"] == {"low": 0, "high": 1}
    assert min(plotted(throughput)) > 0
    assert throughput["models"]["bandwidth"]["location"] > 0
    assert text_of(panel.code.html).strip() == shell.user_ns["report"].source().strip()
    assert panel.status.value.startswith("Finished at step")


def test_a_cell_with_no_loop_shows_its_final_field(live):
    panel = live("%%stencil --live fresh\nfresh = np.arange(3.0) + 1")
    assert plotted(panel.board.frames[0]) == [1, 2, 3]


def test_a_functions_local_is_not_replaced_by_a_global_of_its_name(run, live):
    run("def solve(u):\n    for _ in range(5):\n        u = u + 1\n    return u")
    panel = live("%%stencil --live u\nresult = solve(u)", u=np.zeros(2))
    assert plotted(panel.board.frames[0]) == [5, 5]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("U", "there is no variable named U. Did you mean u?"),
        ("step", "step is of type int, not a NumPy array."),
    ],
)
def test_a_bad_name_is_explained_and_the_run_completes(live, name, message):
    u = np.zeros(3)
    frame = live(f"%%stencil --live {name}\n{COUNT}", u=u).board.frames[0]
    assert (frame["caption"], frame["figure"]) == (f"--live: {message}", None)
    assert u.tolist() == [5, 5, 5]


def test_a_failing_cell_leaves_its_last_state_in_the_panel(shell, as_notebook):
    shell.user_ns["u"] = np.zeros(2)
    result = shell.run_cell(f"%%stencil --live u\n{COUNT}raise type('<b>', (Exception,), {{}})")
    (panel,) = open_panels()
    assert not result.success
    assert plotted(panel.board.frames[0]) == [5, 5]
    assert panel.status.value == "Stopped by &lt;b&gt; at step 5"


def test_choosing_a_target_shows_its_code_and_makes_it_the_default(shell, run, live):
    panel = live(f"%%stencil -t numpy --live u -o report\n{COUNT}", u=np.zeros(3))
    run("%config StencilMagics.target = 'numpy'")
    panel.target.value = "numba"
    assert text_of(panel.code.html).strip() == shell.user_ns["report"].source("numba").strip()
    assert "numba is now the default" in panel.note.value
    assert run("%config StencilMagics.target") == "numba"


def test_choosing_a_missing_target_says_why_and_changes_nothing(run, live):
    panel = live(f"%%stencil --live u\n{COUNT}", u=np.zeros(3))
    panel.target.value = "jax:tpu"
    assert "no TPU plugin" in panel.target.label
    assert "def advance" in text_of(panel.code.html)
    panel.stage.value = "stablehlo:tpu"
    assert "stablehlo.while" in text_of(panel.code.html)
    panel.stage.value = "hlo:tpu"
    assert "No code: JAX has no TPU plugin" in text_of(panel.code.html)
    assert "the default is unchanged" in panel.note.value
    assert run("%config StencilMagics.target") == "auto"


def test_running_a_cell_again_closes_its_widgets_and_no_others(run, live, as_notebook):
    other = live(f"%%stencil --live u\n{COUNT}", u=np.zeros(3))
    of_one_panel = open_widgets()
    as_notebook("second")
    live(f"%%stencil --live u\n{COUNT}")
    edited = live(f"%%stencil --live u\n{COUNT}u += 1")
    assert open_panels() == [other, edited]
    run(f"%%stencil\n{COUNT}")
    assert open_widgets() == of_one_panel


def test_markup_in_code_stays_text():
    code = "# </pre><img src=x onerror=alert(1)>\nu = '<script>' if a < b else 0\n"
    markup = Listing(code)._repr_html_()
    assert set(re.findall(r"<(\w+)", markup)) == {"pre", "span"}
    assert text_of(markup) == code
