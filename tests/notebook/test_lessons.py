"""The lessons, run by nbconvert's engine: with their solutions, and as a student first gets them.

An exercise is three cells in a row, tagged `exercise`, `check` and `solution`. The last is markdown, and
its one fenced block of Python takes the place of the first.
"""

import re
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
DRIVER = Path(__file__).with_name("panel_driver.py")
TOUR = "heat3d.ipynb"  # It has no exercises, and test_batch.py runs it.
every_lesson = pytest.mark.parametrize(
    "path", [path for path in sorted(FOLDER.glob("*.ipynb")) if path.name != TOUR], ids=lambda path: path.stem
)

# The kernel runs this after each cell that draws a panel.
TRY_THE_PANEL = f"__import__('runpy').run_path({str(DRIVER)!r})['try_newest_panel'](get_ipython())"


def tagged(notebook, tag):
    return [place for place, cell in enumerate(notebook.cells) if tag in cell.metadata.get("tags", [])]


def solved(path):
    notebook = nbformat.read(path, as_version=4)
    for place in tagged(notebook, "exercise"):
        (solution,) = re.findall(r"^```python\n(.*?)\n```$", notebook.cells[place + 2].source, re.M | re.S)
        notebook.cells[place].source = solution
    for place, cell in reversed(list(enumerate(notebook.cells))):
        if cell.cell_type == "code" and re.match(r"%%stencil.* --(live|panel|slider|pace)", cell.source):
            notebook.cells.insert(place + 1, nbformat.v4.new_code_cell(TRY_THE_PANEL))
    return notebook


@pytest.fixture
def verdicts(jupyter_environment, tmp_path):
    """Run a notebook in a copy of the folder, and give whether each check passed, with its words."""

    def verdicts(notebook, small=True):
        folder = shutil.copytree(FOLDER, tmp_path / "lessons")
        client = nbclient.NotebookClient(
            notebook, timeout=900, kernel_name="python3", store_widget_state=False
        )
        # A client that accepts input counts as attended, and so gets real panels.
        client.on_notebook_start = lambda notebook: setattr(client.kc, "allow_stdin", True)
        client.execute(cwd=folder, env=jupyter_environment | {"WORKSHOP_SMALL": str(int(small))})
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert [output.text for output in outputs if "Warning: " in output.get("text", "")] == []
        found = [output for output in outputs if "workshop" in output.get("metadata", {})]
        assert len(found) == len(tagged(notebook, "check"))
        return [(output.metadata.workshop.passed, output.data["text/plain"]) for output in found]

    return verdicts


@every_lesson
def test_a_lesson_is_stored_clean_with_a_check_and_a_folded_solution_for_each_exercise(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    exercises = tagged(notebook, "exercise")
    assert 2 <= len(exercises) <= 4
    assert tagged(notebook, "check") == [place + 1 for place in exercises]
    assert tagged(notebook, "solution") == [place + 2 for place in exercises]
    assert all(notebook.cells[place + 2].source.startswith("<details>") for place in exercises)


@every_lesson
@pytest.mark.parametrize("small", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["small", "full"])
def test_the_solutions_pass_every_check(path, small, verdicts):
    assert [words for passed, words in verdicts(solved(path), small) if not passed] == []


@every_lesson
@pytest.mark.slow
def test_the_starters_run_and_get_a_hint_from_every_check(path, verdicts):
    for passed, words in verdicts(nbformat.read(path, as_version=4)):
        assert not passed and "Trying your answer raised" not in words and "Python says" not in words, words
