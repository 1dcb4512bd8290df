"""The panel in real JupyterLab and Notebook 7, in a Chromium that can reach nothing else."""

import re

import pytest
from lab_driver import Notebook, jupyter_lab
from playwright.sync_api import expect, sync_playwright
from support.oracle import usable

# One group, so that parallel workers share one server and one browser.
pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

SETUP = """\
%load_ext stencil_nb
import numpy as np
start = np.random.default_rng(0).random((96, 1009))
u, first, second = start.copy(), np.zeros(5000), np.zeros(5000)
"""
# Rolling keeps the range of u, so the colour bar is still and only the image can change the picture.
ENDLESS = """\
for step in range(10**12):
    first += 1
    u = np.roll(u, 1, axis=1)
    second += 1
"""
CHECK_WHOLE_STEP = """\
n = step + 1
print("whole step:", (first == n).all() and (second == n).all() and (u == np.roll(start, n, axis=1)).all())
"""
SHORT = "for step in range(20):\n    u[1:-1] = 0.5 * (u[2:] + u[:-2])"

DOCUMENTS = """Object.getOwnPropertySymbols(globalThis)
    .filter(key => key.description.startsWith("stencil_nb.bokeh"))
    .flatMap(key => globalThis[key].Bokeh.documents)"""
THROUGHPUT_POINTS = f"""({DOCUMENTS}.find(doc => doc.get_model_by_name("peaks"))
    ?.get_model_by_name("source").data.y.length ?? 0)"""
COLOURS = """canvas => new Set(new Uint32Array(
    canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer)).size"""


@pytest.fixture(scope="module")
def browser(chromium_path):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory, jupyter_environment):
    with jupyter_lab(tmp_path_factory.mktemp("notebooks"), jupyter_environment) as server:
        yield server


@pytest.fixture(params=["lab", pytest.param("notebook", marks=pytest.mark.slow)])
def open_notebook(request, browser, server):
    """Open a notebook of SETUP, already run, and then these cells."""
    opened = []

    def open_notebook(*cells):
        opened.append(Notebook(browser, server, [SETUP, *cells], request.param))
        opened[-1].run(0)
        return opened[-1]

    yield open_notebook
    for notebook in opened:
        notebook.close()
        assert notebook.outside_requests == []
        assert notebook.page_errors == []


def painted_field(output):
    """The image's canvas, once it holds most of the colour map."""
    canvas = output.locator("[data-figure=image] canvas").first.element_handle()
    output.page.wait_for_function(f"canvas => ({COLOURS})(canvas) > 200", arg=canvas, polling=200)
    return canvas


def test_the_panel_moves_until_an_interrupt_leaves_a_whole_step(open_notebook):
    notebook = open_notebook(f"%%stencil --live u\n{ENDLESS}", CHECK_WHOLE_STEP)
    page, output = notebook.page, notebook.start(1)

    page.wait_for_function(f"{THROUGHPUT_POINTS} >= 2")
    canvas = painted_field(output)
    for _ in range(2):
        picture = canvas.evaluate("canvas => canvas.toDataURL()")
        page.wait_for_function("([c, old]) => c.toDataURL() !== old", arg=[canvas, picture], polling=200)
    page.wait_for_function(f"before => {THROUGHPUT_POINTS} > before", arg=page.evaluate(THROUGHPUT_POINTS))
    expect(output.locator(".stencil-code")).to_contain_text("first += 1")
    expect(output.locator(".stencil-code pre")).not_to_have_js_property("scrollTop", 0)
    expect(output.locator("progress")).to_be_visible()

    notebook.interrupt()
    expect(output.locator(".stencil-status")).to_contain_text("Interrupted at step")
    expect(output).to_contain_text("KeyboardInterrupt")
    expect(output.locator("[data-mime-type*=stderr]")).not_to_contain_text("stencil_nb")
    expect(notebook.run(2)).to_contain_text("whole step: True")


def test_progress_shows_until_an_interrupt_leaves_a_whole_step(open_notebook):
    notebook = open_notebook(f"%%stencil\n{ENDLESS}", CHECK_WHOLE_STEP)
    output = notebook.start(1)
    expect(output).to_contain_text("GB/s")
    expect(output.locator("progress")).to_be_visible()
    notebook.interrupt()
    expect(output).to_contain_text("KeyboardInterrupt")
    expect(output.locator("progress")).to_have_count(0)
    expect(notebook.run(2)).to_contain_text("whole step: True")


def test_the_dropdown_a_rerun_and_a_reload(open_notebook):
    count_widgets = "import ipywidgets\nprint(len(ipywidgets.widgets.widget._instances), 'widgets')"
    notebook = open_notebook(f"%%stencil --live u\n{SHORT}", count_widgets)
    page, output = notebook.page, notebook.run(1)
    dropdown, code = output.locator("select").first, output.locator(".stencil-code")
    expect(code).to_contain_text("def ")
    expect(output.locator(".stencil-summary").last).to_contain_text("numba")
    widgets = notebook.run(2).inner_text()

    dropdown.select_option(value=dropdown.locator("option", has_text="jax:tpu").get_attribute("value"))
    expect(code).to_contain_text("import jax.numpy")
    dropdown.select_option("numpy")
    expect(code).to_contain_text("NumPy runs the code as it is written")
    expect(output.locator(".stencil-note")).to_contain_text("numpy is now the default")

    notebook.run(1)
    expect(output.locator(".stencil-summary").last).to_contain_text("numpy")
    expect(dropdown).to_have_value("numpy")
    painted_field(output)
    page.wait_for_function(f"{DOCUMENTS}.length === 2")
    expect(notebook.run(2)).to_have_text(widgets)

    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    notebook.wait_for_kernel()
    painted_field(output)
    expect(output.locator(".stencil-status")).to_have_text("Finished at step 20")


def button(output, name):
    return output.locator(".stencil-header").get_by_role("button", name=name)


@pytest.mark.slow
@pytest.mark.parametrize("open_notebook", ["lab"], indirect=True)
def test_ranks_are_watched_interrupted_and_left_for_threads(open_notebook):
    cells = [
        f"%%stencil -t {usable('mpi:2')} {flags}\n{ENDLESS}" for flags in ("--live u", "--panel --live u")
    ]
    notebook = open_notebook(cells[0], CHECK_WHOLE_STEP, cells[1])
    output = notebook.start(1)
    notebook.page.wait_for_function(f"{THROUGHPUT_POINTS} >= 3")
    painted_field(output)
    expect(output.locator(".stencil-code")).to_contain_text("owns planes 48:96")
    expect(output).to_contain_text("in slabs along axis 0")
    notebook.interrupt()
    expect(output.locator(".stencil-status")).to_contain_text("Interrupted at step")
    notebook.wait_for_cell(1)
    expect(notebook.run(2)).to_contain_text("whole step: True")

    output = notebook.run(3)
    for step, target in enumerate(("mpi:2", "numba", "mpi:2")):
        assert paused_step(output) == step
        output.locator(".stencil-target select").select_option(target)
        button(output, "Step").click()
        expect(output.locator(".stencil-status")).to_have_text(f"Paused at step {step + 1}")
        expect(output.get_by_text("On the ranks:").first).to_have_count(int(target != "numba"))


def paused_step(output):
    expect(output.locator(".stencil-status")).to_contain_text("Paused")
    return int(output.locator(".stencil-status").inner_text().split()[-1].replace(",", ""))


@pytest.mark.parametrize("open_notebook", ["lab", "notebook"], indirect=True)
@pytest.mark.sampled(4)
def test_a_background_run_is_steered_from_the_browser(open_notebook):
    cell = f"%%stencil --panel --live u --slider gain=0:8\n{ENDLESS}    total += gain"
    notebook = open_notebook(
        "gain, total = 0.0, np.zeros(2)", cell, "print(first[0])", CHECK_WHOLE_STEP + "print(total[0])"
    )
    notebook.run(1)
    page, output = notebook.page, notebook.run(2)
    assert paused_step(output) == 0
    canvas = painted_field(output)
    picture = canvas.evaluate("canvas => canvas.toDataURL()")
    button(output, "Play").click()
    page.wait_for_function("([c, old]) => c.toDataURL() !== old", arg=[canvas, picture], polling=200)
    expect(notebook.run(3)).to_have_text("0.0")

    output.locator(".stencil-target select").select_option("jax")
    expect(output.locator(".stencil-code")).to_contain_text("import jax.numpy")
    page.wait_for_function(f"{DOCUMENTS}.some(doc => doc.get_model_by_name('peaks')?.data.y.length === 2)")
    button(output, "Pause").click()
    step = paused_step(output)
    readout = output.get_by_role("textbox", name="gain")
    readout.fill("4")
    readout.press("Enter")
    button(output, "Step").click()
    expect(output.locator(".stencil-status")).to_have_text(f"Paused at step {step + 1:,}")

    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    assert "image/png" in notebook.path.read_text()
    page.reload()
    notebook.wait_for_kernel()
    painted_field(output)
    expect(output.locator(".jp-RenderedImage img")).to_be_hidden()
    button(output, "Write back").click()
    expect(output.locator(".stencil-note")).to_contain_text(f"step {step + 1:,}")
    expect(notebook.run(4)).to_have_text("whole step: True\n4.0")
    with page.expect_download() as download:
        output.get_by_role("button", name="GIF").click()
    assert download.value.path().read_bytes().startswith(b"GIF89a")
    button(output, "Reset").click()
    expect(output.locator(".stencil-status")).to_have_text("Paused at step 0")


@pytest.mark.slow
def test_hovering_gives_an_elements_value_and_a_line_shows_its_code(open_notebook):
    cell = "%%stencil --live w\nw = 1e9 + 1000 * np.arange(30.0)[:, None] + np.arange(900)\nfirst *= 3"
    output = open_notebook(cell).run(1)
    expect(output.locator("[data-figure=image] canvas").first).to_be_visible()
    output.locator("[data-figure=image] .stencil-figure").hover(position={"x": 200, "y": 15})
    readout = output.locator("[data-figure=image] .stencil-readout")
    expect(readout).to_contain_text("w[")
    row, column, value = map(float, re.findall(r"[\d.]+", readout.inner_text()))
    assert value == 1e9 + 1000 * row + column
    output.locator(".stencil-source button").last.click()
    expect(output.locator(".stencil-became").first).to_contain_text("first *= 3")


@pytest.mark.slow
def test_twenty_reruns_leave_nothing_behind(open_notebook):
    count = "import ipywidgets, threading\n"
    count += "threads = sum('panel' in thread.name for thread in threading.enumerate())\n"
    count += "print(len(ipywidgets.widgets.widget._instances), threads)"
    notebook = open_notebook(f"%%stencil --panel --live u\n{ENDLESS}", count)
    counts = []
    for number in range(21):
        output = notebook.run(1)
        assert paused_step(output) == 0
        button(output, "Play").click()
        counts += [notebook.run(2).inner_text()] if number in (0, 20) else []
    assert counts[0] == counts[1] and counts[0].split()[1] == "1"
    notebook.page.wait_for_function(f"{DOCUMENTS}.length === 2")


def test_a_finished_run_stays_on_its_last_frame_and_replays_from_its_first(open_notebook):
    notebook = open_notebook("%%stencil --live u\nfor step in range(50):\n    u += 1", "pass")
    output = notebook.run(1)
    painted_field(output)
    notebook.run(2)  # The kernel has now answered all that the browser sent while it drew the panel.
    moment = output.locator(".stencil-moment")
    expect(moment).to_have_text("step 50")
    output.locator(".stencil-replay button").first.click()
    expect(moment).not_to_have_text("step 50")
    expect(moment).to_have_text("step 50")
