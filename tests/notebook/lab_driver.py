"""Start JupyterLab with Notebook 7 and Voila, and drive a notebook in each as a user would."""

import contextlib
import json
import secrets
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import nbformat
from playwright.sync_api import expect
from support.processes import wait_for_jupyter

PATIENCE_SECONDS = 60

SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Otherwise cells that are out of view are not in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@dataclass(frozen=True)
class Server:
    url: str
    token: str
    root: Path


@contextlib.contextmanager
def jupyter_lab(root, environment):
    for plugin, values in SETTINGS.items():
        path = Path(
            environment["JUPYTER_CONFIG_DIR"], f"lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options += [
        "--LabApp.extension_manager=readonly",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        f"--notebook-dir={root}",
    ]
    log = root / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            env=environment | {"JUPYTER_TOKEN": token, "NUMBA_THREADING_LAYER": "workqueue"},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        port = wait_for_jupyter(process, log, environment)["port"]
        yield Server(f"http://127.0.0.1:{port}", token, root)
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


def write_notebook(server, cells):
    path = server.root / f"{secrets.token_hex(4)}.ipynb"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    cells = list(map(nbformat.v4.new_code_cell, cells))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)
    return path


class Notebook:
    """A notebook, open in a page that can reach only the server. `cells` are texts, or a saved file."""

    def __init__(self, browser, server, cells, app="lab"):
        self.outside_requests = []
        self.page_errors = []
        self.app = app
        self.path = cells if isinstance(cells, Path) else write_notebook(server, cells)
        expect.set_options(timeout=PATIENCE_SECONDS * 1000)
        self.page = browser.new_page(viewport={"width": 1280, "height": 720})
        self.page.set_default_timeout(PATIENCE_SECONDS * 1000)
        self.page.route(lambda url: not url.startswith((f"{server.url}/", "blob:")), self._block)
        self.page.on("pageerror", self._note_error)
        workspace = f"lab/workspaces/{secrets.token_hex(4)}/tree"
        place = {"lab": workspace, "notebook": "notebooks", "voila": "voila/render"}[app]
        self.page.goto(f"{server.url}/{place}/{self.path.name}?token={server.token}")
        if app != "voila":
            self.wait_for_kernel()

    def _note_error(self, error):
        # Notebook 7 throws this as it starts, in any notebook.
        if not ("reading 'schema'" in error.stack and "/static/notebook/" in error.stack):
            self.page_errors.append(error.stack)

    def _block(self, route):
        self.outside_requests.append(route.request.url)
        route.abort()

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def command(self, name, **arguments):
        """Start one of JupyterLab's commands, without waiting for it."""
        self.page.evaluate(
            "([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments]
        )

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def start(self, index):
        self.page.evaluate(
            "index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index
        )
        prompt = self.cell(index).locator(".jp-InputPrompt")
        before = prompt.inner_text()
        self.command("notebook:run-cell")
        expect(prompt).not_to_have_text(before)
        return self.cell(index).locator(".jp-OutputArea")

    def run(self, index):
        """Run a cell to its end, and return its output area."""
        output = self.start(index)
        self.wait_for_cell(index)
        return output

    def wait_for_cell(self, index):
        expect(self.cell(index).locator(".jp-InputPrompt")).not_to_contain_text("*")

    def interrupt(self):
        self.page.locator(".jp-NotebookPanel-toolbar [data-command='notebook:interrupt-kernel']").click()

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def export(self):
        """As HTML, through the File menu and with its dialog's defaults. Returns the file."""
        self.command("notebook:export-to-format", format="html")
        with self.page.expect_download() as download:
            self.page.locator(".jp-Dialog .jp-mod-accept").click()
        download.value.save_as(self.path.with_suffix(".lab.html"))
        return self.path.with_suffix(".lab.html")

    def close(self):
        if self.app != "voila":
            self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.page.close()
