"""What `--live` costs a run with no browser, and how far a browser's picture lags. Usage: live.py cost|lag"""

import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness import Stopwatch, describe_machine, print_header, print_row, ratios, spread
from jupyter_client.manager import start_new_kernel

from stencil_nb.bench.cell_files import WORKLOADS

ROUNDS = 6
CASES = (
    ("heat3d", (256, 400), "T", "--live T"),
    ("jacobi2d", (4096, 720), "u", "--live u"),
    ("cavity_small", (41, 40_000), "w", "--live w"),
)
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
    """In a real kernel, from the request until all its messages have arrived. No browser draws them."""
    manager, client = start_new_kernel(kernel_name="python3")

    def execute(code):
        reply = client.execute_interactive(
            code, allow_stdin=True, store_history=False, output_hook=messages.append
        )
        assert reply["content"]["status"] == "ok", reply["content"]

    messages = []
    try:
        execute("%load_ext stencil_nb\nimport hashlib")
        print_header("Workload", "Options", "Time without", "Time with, over that", "Frames a second")
        for name, size, field, options in CASES:
            setup, cell = re.split(r"(?m)^# %% stencil.*\n", WORKLOADS[name].read_text(encoding="utf-8"))
            times, frames, answers = {"": [], options: []}, [], set()
            # Two rounds warm up, since the schedule tunes itself. The order alternates.
            for number in range(-2, ROUNDS):
                for flags in list(times)[:: -1 if number % 2 else 1]:
                    execute(f"size = {size}\n{setup}")
                    messages.clear()
                    with (stopwatch := Stopwatch()):
                        execute(f"%%stencil -t numba {flags}\n{cell}")
                    states = (each["content"].get("data", {}).get("state", {}) for each in messages)
                    sent = sum(bool(state.get("frames")) for state in states)
                    assert bool(sent) == bool(flags), "the panel has to be on the one side only"
                    if number >= 0:
                        times[flags].append(stopwatch.seconds)
                        frames += [sent / stopwatch.seconds] * bool(flags)
                    messages.clear()
                    execute(f"print(hashlib.sha256({field}.tobytes()).hexdigest(), end='')")
                    answers.add("".join(each["content"].get("text", "") for each in messages))
            assert len(answers) == 1, f"the runs disagree about {field}"
            ratio = spread(ratios(times[options], times[""]))
            print_row(f"`{name}` {size}", f"`{options}`", spread(times[""], " s"), ratio, spread(frames))
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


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
