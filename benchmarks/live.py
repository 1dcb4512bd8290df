"""What `--live` costs a run with no browser, and how far a browser's picture lags. Usage: live.py cost|lag"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness import describe_machine, race, ratios, spread

from stencil_nb.bench.cell_files import workload

CLOCKED = """%%stencil --live u
for step in range(10**9):
    u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
    if step % 20 == 0:
        u[0, 0] = time.time() - began + 10
"""
# The greatest value is the kernel's clock, and the colour bar shows it.
SHOWN_CLOCK = """Object.getOwnPropertySymbols(globalThis)
    .filter(key => key.description.startsWith("stencil_nb"))
    .flatMap(key => globalThis[key].Bokeh.documents).map(doc => doc.get_model_by_name("colour_bar")?.high)
    .find(Boolean)"""


def cost():
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "stencil_nb")
    shell.parent_header = {"content": {"allow_stdin": True}, "metadata": {"cellId": "cell"}}
    shell.display_pub.publish = lambda *args, **keywords: None
    for name, field, size in (
        ("heat3d", "T", (256, 400)),
        ("jacobi2d", "u", (4096, 720)),
        ("cavity_small", "w", (41, 40_000)),
    ):
        cell, namespace = workload(name, size)

        def run(options, variables, cell=cell):
            # The helpers' globals have to be the shell's.
            shell.user_module = type("Module", (), {})()
            shell.user_module.__dict__ = shell.user_ns = variables
            shell.run_cell_magic("stencil", f"-q -t numba {options}", cell)

        contenders = {"plain": lambda v: run("", v), "live": lambda v, field=field: run(f"--live {field}", v)}
        times = race(contenders, namespace, [field], 6)
        print(
            f"| `{name}` | {spread(times['plain'], ' s')} | {spread(ratios(times['live'], times['plain']))} |"
        )


def lag():
    from playwright.sync_api import sync_playwright

    sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/notebook")]
    from lab_driver import Notebook, jupyter_lab

    home, began = Path(tempfile.mkdtemp()), time.time()
    folders = {name: str(home / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")}
    setup = f"%load_ext stencil_nb\nimport time, numpy as np\nu, began = np.random.rand(512, 512), {began}"
    with sync_playwright() as playwright, jupyter_lab(home, os.environ | folders) as server:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        notebook = Notebook(browser, server, [setup, CLOCKED])
        notebook.run(0)
        notebook.start(1)
        notebook.page.wait_for_timeout(60_000)
        lags = []
        for _ in range(20):
            shown = notebook.page.evaluate(SHOWN_CLOCK) - 10
            lags.append(time.time() - began - shown)
            notebook.page.wait_for_timeout(130)
        print(f"The age of the picture after 60 s: {spread(lags, ' s')}")
        notebook.interrupt()


if __name__ == "__main__":
    describe_machine()
    {"cost": cost, "lag": lag}[sys.argv[1]]()
