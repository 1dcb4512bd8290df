"""The lessons, each run alone in an empty folder by nbconvert's engine, with right and wrong answers.

An exercise is three cells in a row, tagged `exercise`, `check` and `solution`. The last is markdown, and
its one fenced block of Python takes the place of the first. Cells tagged `result` then use the answer.

`answers/NN.toml` has a table for each exercise of lesson NN:

- `starter`: words of the hint that the starter gets;
- `right`: other right answers. Each is `[old, new, ...]`, edits of the solution. An empty `old` is all of it;
- `wrong`: the same, with words of the hint as a last item.

Its list `says` holds the output that the lesson's text relies on.
"""

import re
import symtable
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import nbclient
import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from traitlets.config import Config

FOLDER = Path(__file__).parents[2] / "notebooks"
DRIVER = Path(__file__).with_name("panel_driver.py")
LESSONS = sorted(FOLDER.glob("[0-9]*.ipynb"))  # heat3d.ipynb has no exercises, and test_batch.py runs it.
every_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)

# The kernel runs this after each cell that draws a panel.
TRY_THE_PANEL = f"__import__('runpy').run_path({str(DRIVER)!r})['try_newest_panel'](get_ipython())"

# And this before each answer, to show that an exercise needs no variable but functions and CONSTANTS.
FORGET_THE_VARIABLES = """
for _ in [
    name for name, value in globals().items()
    if isinstance(value, (int, float, list, dict, np.ndarray, np.generic, __import__("stencil_nb").Report))
    and not __import__("re").fullmatch("_.*|In|Out|[A-Z_]{4,}", name)
]:
    del globals()[_]
"""
DRAW_NOTHING = "workshop.plot = workshop.show = lambda *arguments, **options: None"


@dataclass
class Answer:
    code: str
    hint: str | None = None
    may_raise: bool = False


def tagged(notebook, tag):
    return [place for place, cell in enumerate(notebook.cells) if tag in cell.metadata.get("tags", [])]


def solution(notebook, place):
    (code,) = re.findall(r"^```python\n(.*?)\n```$", notebook.cells[place + 2].source, re.M | re.S)
    return code


def results(notebook, place):
    """The cells that use this exercise's answer."""
    end = min([each for each in tagged(notebook, "exercise") if each > place], default=len(notebook.cells))
    return [notebook.cells[each].source for each in tagged(notebook, "result") if place < each < end]


def expected(path):
    return tomllib.loads((Path(__file__).parent / "answers" / f"{path.name[:2]}.toml").read_text("utf-8"))


def edited(code, edits):
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert not old or code.count(old) == 1, (old, code)
        code = code.replace(old, new) if old else new
    return code


def solved(path):
    notebook = nbformat.read(path, as_version=4)
    for place in tagged(notebook, "exercise"):
        notebook.cells[place].source = solution(notebook, place)
    for place, cell in reversed(list(enumerate(notebook.cells))):
        if cell.cell_type == "code" and re.match(r"%%stencil.* --(live|panel|slider|pace)", cell.source):
            notebook.cells.insert(place + 1, nbformat.v4.new_code_cell(TRY_THE_PANEL))
    return notebook


def trials(path):
    """Cells that try every answer on its own, and the answer that each of their checks judges."""
    lesson, cells, answers = nbformat.read(path, as_version=4), [DRAW_NOTHING], []
    for number, place in enumerate(tagged(lesson, "exercise"), 1):
        table, code = expected(path)[str(number)], solution(lesson, place)
        starter, best = Answer(lesson.cells[place].source, table["starter"]), Answer(code)
        wrong = [Answer(edited(code, edits), hint, may_raise=True) for *edits, hint in table["wrong"]]
        right = [Answer(edited(code, edits)) for edits in table["right"]]
        for answer in [starter, *wrong, *right, best]:
            answers.append(answer)
            cells += [FORGET_THE_VARIABLES, answer, lesson.cells[place + 1].source]
            cells += results(lesson, place) if answer is starter else []
    return [as_cell(each if isinstance(each, Answer) else Answer(each)) for each in cells], answers


def as_cell(answer):
    return nbformat.v4.new_code_cell(answer.code, metadata={"tags": ["raises-exception"] * answer.may_raise})


def outputs(cells):
    return [output for cell in cells for output in cell.get("outputs", [])]


def verdicts(cells):
    """Whether each check passed, with its words."""
    found = [output for output in outputs(cells) if "workshop" in output.get("metadata", {})]
    return [(output.metadata.workshop.passed, output.data["text/plain"]) for output in found]


def text_of(cells):
    return "".join(each.get("text") or each.get("data", {}).get("text/plain", "") for each in outputs(cells))


def assert_solved(cells, path):
    assert "Warning: " not in text_of(cells)
    count = len(tagged(nbformat.read(path, as_version=4), "check"))
    assert [passed or words for passed, words in verdicts(cells)] == [True] * count
    assert [words for words in expected(path).get("says", []) if words not in text_of(cells)] == []


@pytest.fixture
def execute(jupyter_environment, tmp_path):
    def execute(notebook, small=True):
        # Another test can take a TCP port between its choice and the kernel's start.
        config = Config(KernelManager=Config(transport="ipc", ip=f"{sockets.name}/kernel"))
        client = nbclient.NotebookClient(
            notebook, timeout=900, kernel_name="python3", store_widget_state=False, config=config
        )
        # A client that accepts input counts as attended, and so gets real panels.
        client.on_notebook_start = lambda notebook: setattr(client.kc, "allow_stdin", True)
        client.execute(cwd=tmp_path, env=jupyter_environment | {"WORKSHOP_SMALL": str(int(small))})
        return notebook.cells

    with (sockets := tempfile.TemporaryDirectory()):  # A socket's path has to be short.
        yield execute


@every_lesson
def test_a_lesson_is_stored_clean_with_a_check_and_a_folded_solution_for_each_exercise(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    exercises = tagged(notebook, "exercise")
    assert 2 <= len(exercises) <= 5
    assert tagged(notebook, "check") == [place + 1 for place in exercises]
    assert tagged(notebook, "solution") == [place + 2 for place in exercises]
    for number, place in enumerate(exercises, 1):
        assert notebook.cells[place + 1].metadata.jupyter.source_hidden
        assert notebook.cells[place + 2].source.startswith("<details>")
        assert len(expected(path)[str(number)]["wrong"]) >= 3 and expected(path)[str(number)]["right"]
    links = re.findall(r"\]\(([^)]+\.ipynb)\)", "".join(cell.source for cell in notebook.cells))
    assert all((FOLDER / link).exists() for link in links)


def names(source):
    """The variables that a cell sets, and those that it takes from other cells."""
    python = TransformerManager().transform_cell(re.sub(r"\A%%.*", "", source))
    top = symtable.symtable(python, "cell", "exec")
    tables, read = [top], set()
    for table in tables:
        tables += table.get_children()
        read |= {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
    bound = [each for each in top.get_symbols() if each.is_assigned()]
    return {each.get_name() for each in bound if not each.is_namespace()}, read - {
        each.get_name() for each in bound
    }


@every_lesson
def test_an_exercise_overwrites_no_variable_that_the_lesson_uses_and_constants_are_set_once(path):
    notebook = nbformat.read(path, as_version=4)
    own = {place for tag in ("exercise", "check", "result") for place in tagged(notebook, tag)}
    cells = {
        place: names(cell.source) for place, cell in enumerate(notebook.cells) if cell.cell_type == "code"
    }
    set_by_exercises = {name for place in own for name in cells[place][0]}
    assert not set_by_exercises & {name for place in cells.keys() - own for name in cells[place][1]}
    constants = [name for bound, _ in cells.values() for name in bound if re.fullmatch("[A-Z_]{4,}", name)]
    assert len(constants) == len(set(constants))


@every_lesson
def test_a_lesson_runs_with_its_solutions_and_each_check_judges_other_answers(path, execute):
    notebook, (more, answers) = solved(path), trials(path)
    length = len(notebook.cells)
    notebook.cells += more
    cells = execute(notebook)
    misjudged = [
        f"{answer.code}\nwanted: {answer.hint}\ngot: {words}"
        for answer, (passed, words) in zip(answers, verdicts(cells[length:]), strict=True)
        if (passed or answer.hint not in words if answer.hint else not passed)
    ]
    assert not misjudged, "\n\n".join(misjudged)
    assert_solved(cells[:length], path)


@every_lesson
@pytest.mark.slow
def test_the_solutions_pass_every_check_at_full_size(path, execute):
    assert_solved(execute(solved(path), small=False), path)


@every_lesson
@pytest.mark.slow
def test_a_lesson_runs_to_its_end_with_the_starters(path, execute):
    found = verdicts(execute(nbformat.read(path, as_version=4)))
    assert found and not any(passed for passed, _ in found)


def first_cell(path):
    return next(cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code").source


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        (["git+https://example.invalid/stencil_nb"], "git+https://example.invalid/stencil_nb"),
        (["", " my files/stencil_nb-1-py3-none-any.whl "], "{here}/my%20files/stencil_nb-1-py3-none-any.whl"),
        (["stencil_nb"], "{here}/stencil_nb"),  # Never a name for an index to resolve.
    ],
)
def test_the_first_cell_installs_from_where_the_student_says(shell, run, monkeypatch, tmp_path, typed, url):
    (source,) = set(map(first_cell, LESSONS))
    commands, replies = [], iter(typed)
    shell.register_magic_function(commands.append, magic_name="pip")
    monkeypatch.chdir(tmp_path)
    run(source, input=lambda prompt: next(replies))
    assert commands == []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    run(source)
    assert commands == [f'install -q "stencil_nb[notebook] @ {url.format(here=tmp_path.as_uri())}"']
