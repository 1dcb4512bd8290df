"""The Python side of `--live`."""

import base64
import html
import io
import os
import re
import threading

import ipywidgets
import numpy as np
import PIL.Image
import pytest
from panel_driver import newest_panel, open_panels, open_widgets, plotted, wait_for_status, wait_until

from stencil_nb.widgets.listing import Listing
from stencil_nb.widgets.sampling.history import MAX_FRAMES

pytestmark = pytest.mark.usefixtures("close_widgets_afterwards")

COUNT = "for step in range(5):\n    u += 1\n"


def text_of(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def test_the_panel_ends_on_the_final_state(shell, live):
    panel = live(f"%%stencil --live u v -o report\n{COUNT}u *= 2", u=np.zeros(3), v=np.eye(4))
    line, image, throughput = panel.viewer.board.frames
    assert [frame["figure"] for frame in panel.viewer.board.frames] == ["curve", "image", "throughput"]
    assert plotted(line) == [10, 10, 10]
    assert [image["models"]["colour_bar"][end] for end in ("low", "high")] == [0, 1]
    assert min(plotted(throughput)) > 0
    assert throughput["models"]["peaks"]["data"]["y"][0] > 0
    assert text_of(panel.code.html).strip() == shell.user_ns["report"].source().strip()
    assert panel.status.value.startswith("Finished at step")


@pytest.mark.parametrize("loop", ["sound.run(5)", "for _ in range(5): sound.step()"])
def test_an_apps_field_is_plotted(shell, run, live, loop):
    run("from stencil_nb import apps, fd\nsound = apps.Acoustic(fd.Grid((20,)), lambda x: x)")
    panel = live(f"%%stencil --live sound.P\n{loop}")
    assert plotted(panel.viewer.board.frames[0]) == shell.user_ns["sound"].P.tolist()
    assert panel.status.value.startswith("Finished at step 5")


def test_a_cell_with_no_loop_shows_its_final_field(live):
    panel = live("%%stencil --live fresh\nfresh = np.arange(3.0) + 1")
    assert plotted(panel.viewer.board.frames[0]) == [1, 2, 3]


def test_a_functions_local_is_not_replaced_by_a_global_of_its_name(run, live):
    run("def solve(u):\n    for _ in range(5):\n        u = u + 1\n    return u")
    panel = live("%%stencil --live u\nresult = solve(u)", u=np.zeros(2))
    assert plotted(panel.viewer.board.frames[0]) == [5, 5]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("U", "there is no variable named U. Did you mean u?"),
        ("step", "step is of type int, not a NumPy array."),
    ],
)
def test_a_bad_name_is_explained_and_the_run_completes(live, name, message):
    u = np.zeros(3)
    frame = live(f"%%stencil --live {name}\n{COUNT}", u=u).viewer.board.frames[0]
    assert (frame["caption"], frame["figure"]) == (f"--live: {message}", None)
    assert u.tolist() == [5, 5, 5]


def test_a_failing_cell_leaves_its_last_state_in_the_panel(shell, as_notebook):
    shell.user_ns["u"] = np.zeros(2)
    result = shell.run_cell(f"%%stencil --live u\n{COUNT}raise type('<b>', (Exception,), {{}})")
    (panel,) = open_panels()
    assert not result.success
    assert plotted(panel.viewer.board.frames[0]) == [5, 5]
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


def test_an_expression_is_plotted_and_a_fast_run_can_be_replayed_and_saved(live):
    viewer = live(
        '%%stencil --live "np.hypot(u, v)"\nfor step in range(50): u += 1', u=np.zeros(3), v=np.zeros(3)
    ).viewer
    assert plotted(viewer.board.frames[0]) == [50] * 3
    viewer.scrubber.value = 0
    assert plotted(viewer.board.frames[0]) == [0] * 3
    assert PIL.Image.open(io.BytesIO(viewer.as_gif())).n_frames == len(viewer.recording.history.moments) > 2


@pytest.mark.parametrize(("stopped_at", "left_at"), [(MAX_FRAMES - 3, MAX_FRAMES), (50, 50)])
def test_a_replay_that_runs_out_ends_on_the_last_frame_and_a_paused_one_stays(live, stopped_at, left_at):
    replay = live(f"%%stencil --live u\n{COUNT}", u=np.zeros(3)).viewer._replay
    playing = "playing" if replay.has_trait("playing") else "_playing"  # In ipywidgets 7.
    replay.set_state({playing: True})
    assert replay.value == 0 and replay.step > 3
    replay.set_state({playing: False, "value": stopped_at})
    assert replay.value == left_at


def test_slices_are_chosen_and_a_range_is_fixed(live):
    viewer = live(f"%%stencil --live u\n{COUNT}", u=np.arange(60.0).reshape(3, 4, 5)).viewer
    viewer.fixed.value = True
    before = viewer.board.frames[0]["models"]["colour_bar"]
    viewer.axis.value = 2
    viewer.slice.value = 4
    assert viewer.board.frames[0]["caption"] == "u[:, :, 4]"
    assert viewer.board.frames[0]["models"]["colour_bar"] == before


@pytest.mark.parametrize("stage", ["numba", "asm", "ir", "jax", "stablehlo", "cupy", "ptx"])
def test_each_line_knows_what_it_became(run, live, stage):
    if not os.environ.get("CI") and (module := {"stablehlo": "jax", "ptx": "cupy"}.get(stage)):
        pytest.importorskip(module)
    run("def halved(a):\n    return a / 2")
    panel = live(
        "%%stencil --live u\nfor step in range(2):\n    u += halved(u) * 3\n    u.sort()", u=np.ones(4)
    )
    panel.target.value = {"stablehlo": "jax", "ptx": "cupy", "asm": "numba", "ir": "numba"}.get(stage, stage)
    panel.stage.value = stage
    _, _, update, sort, helper = panel.code.lines
    generated = text_of(panel.code.html).split("\n")
    assert re.search(r"\* 3|mul|fma", "".join(generated[k] for k in update["became"]))
    assert helper["helper"] and helper["became"] and sort["numpy"] and not sort["became"]
    assert [kind for kind, _ in panel.code.notes] == ["kernel", "kernel", "numpy"]


def test_a_fresh_panel_says_that_its_code_is_yet_to_come(background):
    panel, run = background(f"%%stencil -t numba --panel\n{COUNT}", u=np.zeros(3))
    assert "after the first step" in text_of(panel.code.html)
    run.step.click()
    wait_until(panel, lambda: "u += 1" in text_of(panel.code.html))


def test_a_field_that_turns_nan_pauses_the_run(background):
    cell = "%%stencil --panel\nfor step in range(100):\n    u[1:] *= 1e100"
    panel, run = background(cell, u=np.ones(3))
    run.play.click()
    wait_until(panel, lambda: panel.status.value == "Paused at step 4")
    assert "u turned NaN or infinite at step 4" in panel.viewer.warning.value
    assert "stability" in panel.viewer.warning.value


def test_the_schedule_is_shown_and_can_be_changed_between_steps(background):
    cell = "%%stencil --panel --schedule depth=3, chunk=2\nfor step in range(100):\n    u[1:] += u[:-1]"
    panel, run = background(cell, u=np.zeros(50))
    for step, (typed, shown) in enumerate(
        [(panel.schedule.value, "depth=3"), ("depth=2", "depth=2"), ("deep", "depth=2")], 1
    ):
        panel.schedule.value = typed
        run.step.click()
        wait_until(panel, lambda step=step: panel.status.value == f"Paused at step {step}")
        assert panel.code.notes[1][1].startswith(f"Its schedule is {shown},")
    assert "unknown schedule setting" in panel.note.value


def test_sliders_that_would_do_nothing_are_refused(run, background):
    run("def kick():\n    u[0] += push")
    cell = "%%stencil --slider nu=0:1 dt=0:1 push=0:5 t=0:1 u=0:1 nt=1:9 no=0:1\ndt = nu / 2\n"
    cell += "for step in range(nt):\n    u += dt\n    t = step\n    kick()"
    panel, run = background(cell, u=np.zeros(2), nu=0.5, t=0, push=2, nt=5)
    refusals = [slider.refusal.partition(": ")[2] for slider in run.sliders]
    for refusal, reason in zip(
        refusals,
        ["not read nu", "^$", "^$", "sets t", "not a number", "not read nt", "no variable"],
        strict=True,
    ):
        assert re.search(reason, refusal)
    run.sliders[2].choose("4")
    run.step.click()
    wait_until(panel, lambda: panel.status.value == "Paused at step 1")
    assert plotted(panel.viewer.board.frames[0]) == [4.25, 0.25]


def test_an_error_in_the_background_is_shown_with_its_line(background):
    panel, run = background("%%stencil --panel\nfor step in range(9):\n    u[step] = 1\n", u=np.zeros(3))
    run.play.click()
    wait_until(panel, lambda: "IndexError on line 3" in panel.viewer.warning.value)


def test_compare_leaves_one_runs_state_and_output(run, shell, capsys):
    run(
        f"%%stencil --compare numba -o table\n{COUNT}print('once')\ndisplay('shown')\nv = u + rng.random()",
        u=np.zeros(3),
        rng=np.random.default_rng(0),
    )
    expected = np.random.default_rng(0)
    assert (shell.user_ns["v"] == 5 + expected.random()).all() and shell.user_ns[
        "rng"
    ].random() == expected.random()
    printed = capsys.readouterr().out
    assert (printed.count("once\n"), printed.count("'shown'"), shell.user_ns["table"].runs) == (1, 1, 3)


def test_the_notebooks_own_panel_sets_defaults_and_follows_the_last_cell(run, live, as_notebook):
    panel = live("%stencil_panel")
    panel.threads.value = 1
    as_notebook("second")
    run(f"%%stencil -t numba\n{COUNT}", u=np.zeros(3))
    assert "u += 1" in text_of(panel.code.html)
    assert (run("%config StencilMagics.threads"), run("%config StencilMagics.target")) == (1, "auto")


def test_pace_opens_a_panel_that_plays_so_many_steps_a_frame(shell, live):
    live("%%stencil -t numba --live u --pace 7\nfor step in range(30):\n    u += 1", u=np.zeros(3))
    panel, run = newest_panel(shell)
    wait_for_status(panel, "Paused at step 0")
    assert run.speed.label == "7 a frame"
    run.play.click()
    wait_for_status(panel, "Finished")
    assert [moment.step for moment in panel.viewer.recording.history.moments] == [0, 7, 14, 21, 28, 30]


def test_a_background_run_sends_nothing_from_its_own_thread(shell, background, monkeypatch):
    senders, sent = set(), ipywidgets.Widget._send

    def send(*arguments, **keywords):
        senders.add(threading.current_thread())
        sent(*arguments, **keywords)

    monkeypatch.setattr(ipywidgets.Widget, "_send", send)
    monkeypatch.setattr(
        shell.display_pub, "publish", lambda *_, **__: senders.add(threading.current_thread())
    )
    cell = "%%stencil --slider k=0:9 --pace 2\nfor step in range(9):\n    u += k\n    u[step // 2] = 0"
    panel, run = background(cell, u=np.zeros((3, 4, 5)), k=1)
    run.sliders[0].choose("2")
    panel.viewer.slice.value = 2
    run.write.click()
    run.play.click()
    wait_until(panel, lambda: not run.mailbox.is_expecting)
    assert "IndexError" in panel.viewer.warning.value and "step 0" in panel.note.value
    assert panel.viewer.board.frames[0]["caption"] == "u[2, :, :]"
    run.reset.click()
    wait_until(panel, lambda: not run.mailbox.is_expecting)
    assert (panel.status.value, panel.viewer.warning.value) == ("Paused at step 0", "")
    assert senders == {threading.current_thread()}


@pytest.mark.parametrize(
    ("before", "n", "words"),
    [({"n": 7}, 7, "n = 7 (its value before the sweep)"), ({}, 20, "n = 20 (the sweep's first value)")],
)
def test_a_sweep_says_which_size_it_left(run, shell, before, n, words):
    run("%%stencil --compare numba --sweep n=20,30 -o table\nu = np.ones(n)\nu += 1", **before)
    assert shell.user_ns["u"].tolist() == [2] * n
    table = shell.user_ns["table"]
    for shown in repr(table), text_of(table._repr_html_()):
        assert f"The variables now hold the result of one run in NumPy, with {words}." in shown


@pytest.mark.parametrize("option", ["", "--panel"])
def test_the_saved_picture_takes_the_colours_that_are_chosen(shell, live, monkeypatch, option):
    shown = []
    monkeypatch.setattr(shell.display_pub, "publish", lambda data, **_: shown.append(data.get("image/png")))
    panel = live(f"%%stencil -t numpy --live u {option}\n{COUNT}", u=np.eye(4))

    def is_inferno():
        picture = PIL.Image.open(io.BytesIO(base64.b64decode([png for png in shown if png][-1])))
        return (np.asarray(picture) == (252, 254, 164)).all(axis=-1).sum() > 1000

    wait_until(panel, lambda: any(shown))
    assert is_inferno()
    panel.viewer.colours.label = "gray"
    wait_until(panel, lambda: not is_inferno())
