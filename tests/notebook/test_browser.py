"""The panel in real JupyterLab, Notebook 7 and Voila, in a Chromium that can reach nothing else."""

import re
import shutil
import subprocess
import sys

import nbformat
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
        if request.param != "voila":  # It runs them all.
            opened[-1].run(0)
        return opened[-1]

    yield open_notebook
    for notebook in opened:
        notebook.close()
        # Voila's own template asks for these two, and does without.
        of_voila = ("/@fortawesome/", "/mathjax/") if notebook.app == "voila" else ()
        assert [url for url in notebook.outside_requests if not any(part in url for part in of_voila)] == []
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

    notebook.save()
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

    notebook.save()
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
@pytest.mark.parametrize("axes", ["", "--axes x=0:3 z=0:-1"])
def test_hovering_gives_an_elements_value_and_a_line_shows_its_code(open_notebook, axes):
    cell = (
        f"%%stencil --live w {axes}\nw = 1e9 + 1000 * np.arange(30.0)[:, None] + np.arange(900)\nfirst *= 3"
    )
    output = open_notebook(cell).run(1)
    expect(output.locator("[data-figure=image] canvas").first).to_be_visible()
    output.locator("[data-figure=image] .stencil-figure").hover(position={"x": 200, "y": 30})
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


STEERED = """\
%%stencil --live u --axes y[m]=0:1 x[m]=0:3 --arrows u start --slider gain=1e-3:8:log
gain = 0.123456789
for step in range(10**12):
    u = np.roll(u, 1, axis=1)
    first += gain
"""


@pytest.mark.parametrize("open_notebook", ["notebook", "voila"], indirect=True)
def test_other_front_ends_show_a_finished_run_and_play_a_panel(open_notebook):
    notebook = open_notebook(f"%%stencil -t numpy --live u\n{SHORT}", STEERED.replace("\n", " -t numpy\n", 1))
    if notebook.app == "notebook":
        notebook.run(1), notebook.run(2)
    finished, steered = (notebook.page.locator(".stencil-panel").nth(index) for index in range(2))
    finished.scroll_into_view_if_needed()
    expect(finished.locator(".stencil-status")).to_have_text("Finished at step 20")
    painted_field(finished)
    steered.scroll_into_view_if_needed()
    assert paused_step(steered) == 0
    canvas = painted_field(steered)
    picture = canvas.evaluate("canvas => canvas.toDataURL()")
    button(steered, "Play").click()
    expect(steered.locator(".stencil-status")).to_contain_text(re.compile("^step [1-9]"))
    notebook.page.wait_for_function("([c, old]) => c.toDataURL() !== old", arg=[canvas, picture], polling=200)
    button(steered, "Pause").click()
    assert paused_step(steered) > 0
    expect(notebook.page.locator(".jp-RenderedImage img")).to_have_count(2)
    expect(notebook.page.locator(".jp-RenderedImage img:visible")).to_have_count(0)


def test_the_field_follows_the_window_and_the_theme_and_a_slider_is_exact(open_notebook):
    notebook = open_notebook(STEERED.replace("\n", " -t numpy\n", 1), "print(first[0])")
    page, output = notebook.page, notebook.run(1)
    painted_field(output)
    fits = """() => {
        const box = name => document.querySelector(name).getBoundingClientRect();
        const [panel, field] = [box(".stencil-panel"), box("[data-figure=image] .stencil-figure > div")];
        return Math.abs(field.width - panel.width) < 10 && field.bottom - panel.top < innerHeight - 125;
    }"""
    for width, height in (1280, 720), (1920, 1080), (1280, 720):
        page.set_viewport_size({"width": width, "height": height})
        page.wait_for_function(f"innerWidth === {width} && ({fits})()")
    button(output, "Full screen").click()
    page.wait_for_function(f"document.fullscreenElement?.clientWidth === innerWidth && ({fits})()")
    button(output, "Exit full screen").click()
    notebook.command("apputils:change-theme", theme="JupyterLab Dark")
    ink = f"{DOCUMENTS}.flatMap(doc => doc.get_model_by_name('bar')?.major_label_text_color ?? [])[0]"
    page.wait_for_function(f"{ink}.includes('255, 255, 255')")
    notebook.command("apputils:change-theme", theme="JupyterLab Light")
    page.wait_for_function(f"{ink}.includes('0, 0, 0')")

    box, thumb = output.get_by_role("textbox", name="gain"), output.get_by_role("slider", name="Slide gain")
    expect(box).to_have_value("0.123456789")
    thumb.press("ArrowRight")
    expect(box).not_to_have_value("0.123456789")
    thumb.press("ArrowLeft")
    expect(box).to_have_value("0.123456789")
    box.fill("much")
    box.press("Enter")
    expect(output.locator(".stencil-refusal")).to_contain_text("'much' is not a number")
    expect(box).to_have_value("0.123456789")
    box.fill("20.000000000001")
    button(output, "Step").click()
    expect(output.locator(".stencil-status")).to_have_text("Paused at step 1")
    button(output, "Write back").click()
    expect(output.locator(".stencil-note")).to_contain_text("step 1")
    expect(notebook.run(2)).to_have_text("20.000000000001")


def assert_all_is_shown(page):
    """Of the notebook in the test below."""
    outputs = page.locator(".jp-OutputArea")
    pictures = outputs.locator("img:visible")
    expect(pictures).to_have_count(3)
    for picture in pictures.all():
        assert picture.evaluate("async image => (await image.decode(), image.naturalWidth)") > 500
    summaries = outputs.get_by_text(re.compile(r"\d+ steps? in .* T_eff [\d.]+ GB/s"))
    expect(summaries).to_have_count(3)
    last_fold = outputs.get_by_text("measured for a large copy").last
    if not last_fold.is_visible():
        summaries.last.click()
    expect(last_fold).to_be_visible()
    expect(outputs.get_by_text("The variables now hold the result of one run")).to_have_count(2)
    expect(outputs.get_by_role("cell", name="T_eff, GB/s")).to_have_count(2)
    shown = "\n".join(outputs.all_inner_texts())
    assert not re.search(r"</?[a-z]|Error displaying|Loading widget", shown), shown


@pytest.mark.parametrize("open_notebook", ["lab"], indirect=True)
def test_with_no_kernel_every_export_shows_the_pictures_and_reports(open_notebook, browser, server):
    sweep = "%%stencil --compare numba --sweep n=50,90\nw = np.ones(n)\nfor _ in range(3): w += 1"
    options = "--live u", "--panel --live u", "--compare numba", "-t numba --show"
    notebook = open_notebook(*(f"%%stencil {each}\n{SHORT}" for each in options), sweep)
    outputs = [notebook.run(index) for index in range(1, 6)]
    button(outputs[1], "Play").click()
    expect(outputs[1].locator(".stencil-status")).to_have_text("Finished at step 20")
    expect(outputs[1]).to_contain_text("20 steps in")
    expect(notebook.page.locator(".jp-OutputArea img:visible")).to_have_count(1)  # The sweep's chart.
    notebook.save()

    subprocess.run([sys.executable, "-m", "nbconvert", "--to", "html", notebook.path], check=True)
    # Lab's export is sanitised. With scripts off too, it is what a static viewer shows.
    for file, has_scripts in (notebook.path.with_suffix(".html"), True), (notebook.export(), False):
        with browser.new_context(java_script_enabled=has_scripts, offline=True) as context:
            page = context.new_page()
            page.goto(file.as_uri())
            assert_all_is_shown(page)

    # A copy has a kernel of its own, which knows none of the widgets. One that was changed is not trusted.
    kept, mailed = server.root / "kept.ipynb", server.root / "mailed.ipynb"
    shutil.copy(notebook.path, kept)
    changed = nbformat.read(kept, as_version=4)
    changed.cells[0].source += "# From a colleague"
    nbformat.write(changed, mailed)
    for path in kept, mailed:
        reopened = Notebook(browser, server, path)
        assert_all_is_shown(reopened.page)
        reopened.close()
