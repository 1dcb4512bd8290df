"""Notebooks run by nbconvert's engine, where nobody is watching."""

from pathlib import Path

import nbclient
import nbformat
import pytest

EXAMPLE = Path(__file__).parents[2] / "notebooks" / "heat3d.ipynb"


def execute(notebook, environment):
    nbclient.NotebookClient(notebook, timeout=300, kernel_name="python3").execute(env=environment)


def test_the_example_is_stored_without_outputs():
    notebook = nbformat.read(EXAMPLE, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.parametrize("size", [24, pytest.param(160, marks=pytest.mark.slow)])
def test_the_example_runs_with_plain_output_and_equals_numpy(jupyter_environment, size):
    notebook = nbformat.read(EXAMPLE, as_version=4)
    (setup,) = [cell for cell in notebook.cells if "n = 160" in cell.source]
    setup.source = setup.source.replace("n = 160", f"n = {size}")
    same_code = "report.source('numba').replace('range(3000)', 'range(40)') == compiled.source('numba')"
    same_code += " or not compiled.kernels" * (size < 100)  # Its short run is then left to NumPy.
    notebook.cells.append(nbformat.v4.new_code_cell(f"print(report.fallbacks, {same_code})"))
    execute(notebook, jupyter_environment)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Equal to NumPy's result: True" in printed
    assert printed.endswith("[] True\n")
    kinds = {kind for output in outputs for kind in output.get("data", {})}
    assert kinds == {"text/plain", "text/html", "image/png"}


def test_a_failing_cell_stops_the_notebook(jupyter_environment):
    cells = ["%load_ext stencil_nb", "%%stencil\nx = 0\n1 / x", "print('too far')"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="ZeroDivisionError"):
        execute(notebook, jupyter_environment)
    assert "stencil_nb" not in "".join(notebook.cells[1].outputs[0].traceback)
    assert notebook.cells[2].outputs == []


def test_a_panel_and_a_comparison_give_plain_output_and_do_not_hang(jupyter_environment):
    cells = [
        "%load_ext stencil_nb\nimport numpy as np\nu = np.zeros(3)",
        "%%stencil --panel\nwhile True: u += 1",
    ]
    cells += ["%%stencil --compare numba\nfor _ in range(2): u += 1", "print(u)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    execute(notebook, jupyter_environment)
    _, (panel,), (table,), (last,) = (cell.outputs for cell in notebook.cells)
    assert "not run" in panel.text and "Speed-up" in table.data["text/plain"] and last.text == "[2. 2. 2.]\n"


def test_live_leaves_a_picture_and_names_a_bad_field(jupyter_environment):
    cells = ["%load_ext stencil_nb\nimport numpy as np\nu = np.eye(9)"]
    cells += ["%%stencil -t numpy --live u w\nfor _ in range(2): u += 1"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    execute(notebook, jupyter_environment)
    fault, picture, report = notebook.cells[1].outputs
    assert fault.text == "--live: there is no variable named w.\n"
    assert "image/png" in picture.data and "2 steps" in report.data["text/html"]
    assert "widgets" not in notebook.metadata
