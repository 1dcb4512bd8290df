"""The examples in the README and the manual run, and the table of what compiles is true.

A page's `python` blocks run in order as the cells of one notebook, which has loaded the extension and
imported `np` and `stencil_nb`. A block with a comment line that starts `# Needs a GPU` or `# Needs mpiexec`
is only checked for its syntax.
"""

import ast
import os
import re
import sys
import textwrap
from typing import NamedTuple

import pytest
from support.oracle import ROOT, usable

SETUP = """
import math, types
rng = np.random.default_rng(0)
u, v, x, y = rng.random((11, 12)), rng.random((11, 12)), rng.random(12), rng.random(12)
z, k, mask, idx = x + 1j * y, np.arange(5), u > 0.5, np.array([4, 0, 4, -3])
t, log, model, fields = 0, [], types.SimpleNamespace(u=u.copy()), {"u": v.copy()}
"""
PAGE = (ROOT / "docs/what-compiles.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| [^|]+ \| (`.*`) \| (compiled|NumPy).* \|$", PAGE, re.MULTILINE)
EXAMPLES = [(example, runs) for cell, runs in ROWS for example in re.findall(r"`([^`]+)`", cell)]


def test_the_table_was_found():
    assert len(ROWS) == PAGE.count("| compiled") + PAGE.count("| NumPy |") > 20


@pytest.mark.parametrize(("example", "runs"), EXAMPLES)
def test_example(matches_numpy, example, runs):
    cell = f"for n in range(3):\n    {example}\n    y += 1\n"
    report = matches_numpy(cell, SETUP, strict=runs == "compiled", rtol=1e-14)
    assert bool(report.fallbacks) == (runs == "NumPy")


BLOCK = re.compile(r"^( *)```(?:python|py|ipython)3?\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
CANNOT_RUN_HERE = re.compile(r"^# Needs (a GPU|mpiexec)\b", re.MULTILINE)
PRELUDE = "%load_ext stencil_nb\nimport numpy as np\nimport stencil_nb\n"
PLATE = """
T, nt, c = np.random.default_rng(0).random((12,) * {rank}), 4, 0.1
T2 = T.copy()
def laplacian(A):
    return stencil_nb.fd.laplacian(A, (1,) * {rank})
"""
ROD = """
u, nt, nu = np.linspace(0, 1, 40) ** 2, 4, 0.1
source, namespace = "for step in range(4): u[1:-1] += 0.1 * u[2:]", {"np": np, "u": u}
"""
# The names that a page's short examples leave to the reader.
GIVEN = {
    "README.md": PLATE.format(rank=3),
    "docs/magic.md": PLATE.format(rank=2),
    "docs/api.md": ROD,
    "docs/compare.md": ROD,
    "docs/schedule.md": ROD,
    "docs/jax.md": "import jax\nk, T, observed = np.ones(15), np.linspace(0, 1, 16) ** 2, np.zeros(16)",
}


class Block(NamedTuple):
    line: int
    code: str


def blocks_of(text):
    return [
        Block(text.count("\n", 0, found.start()) + 1, textwrap.dedent(found[2]))
        for found in BLOCK.finditer(text)
    ]


PAGES = {
    path.relative_to(ROOT).as_posix(): blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (blocks := blocks_of(path.read_text(encoding="utf-8")))
}


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """Run a page's blocks in a new IPython shell, in an empty folder. Gives the shell's variables."""
    if not os.environ.get("CI"):
        pytest.importorskip("IPython")
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}), colors="nocolor")

    def run_page(page, blocks):
        shell.run_cell(PRELUDE + GIVEN.get(page, ""), store_history=True).raise_error()
        for line, code in blocks:
            try:
                if CANNOT_RUN_HERE.search(code):
                    ast.parse(shell.transform_cell(re.sub(r"\A%%.*", "", code)))
                else:
                    shell.run_cell(code, store_history=True).raise_error()
            except Exception as error:
                raise AssertionError(f"the example at {page}:{line} raised {error!r}") from error
        return shell.user_ns

    yield run_page
    shell.cleanup()
    InteractiveShell.clear_instance()


def test_the_pages_were_found():
    assert PAGES.keys() >= {*GIVEN, "docs/moving.md"}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run(run_page, page):
    if any(re.search(r"\bjax\b", block.code) for block in PAGES[page]):
        usable("jax")
    run_page(page, PAGES[page])


def test_blocks_share_their_variables_and_marked_ones_do_not_run(run_page):
    text = """
```python
x = np.zeros(2)
```
1. In a list:
   ```python
   %%stencil
   x += 1
   ```
```python
%%stencil -t cupy
# Needs a GPU.
x += 10
```
```sh
x += 100
```
"""
    assert run_page("new.md", blocks_of(text))["x"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "code", ["undefined", "%%stencil\n1 / 0", "%%stencil --no-such-option\n1", "# Needs mpiexec.\nfor:"]
)
def test_a_broken_example_is_named(run_page, code):
    with pytest.raises(AssertionError, match=r"new\.md:3 raised"):
        run_page("new.md", blocks_of(f"# Title\n\n```python\n{code}\n```\n"))


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
