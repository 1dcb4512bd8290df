"""The examples in the README and the manual run, and the table of what compiles is true.

A page's `python` blocks run in order as the cells of one notebook, which has loaded the extension and
imported `np` and `stencil_nb`. The README's notebook starts empty, so its example runs as pasted. A block
with a comment line that starts `# Needs a GPU` or `# Needs mpiexec` is only checked for its syntax.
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
from scipy import ndimage, sparse
A = sparse.csr_array(np.eye(12, k=1))
rng = np.random.default_rng(0)
u, v, x, y = rng.random((11, 12)), rng.random((11, 12)), rng.random(12), rng.random(12)
z, k, mask, idx = x + 1j * y, np.arange(5), u > 0.5, np.array([4, 0, 4, -3])
t, log, model, fields = 0, [], types.SimpleNamespace(u=u.copy()), {"u": v.copy()}
"""
PAGE = (ROOT / "docs/what-compiles.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| [^|]+ \| (`.*`) \| (compiled|NumPy).* \|$", PAGE, re.MULTILINE)
# The table has room for about one example of each kind. These try the other functions and forms.
ALSO_COMPILED = [
    "u[::-1] = u",
    "u[..., None, 0] = 1",
    "u[np.s_[1:, :]] *= 2",
    "u[n] = u[n + 1]",
    "x[n : n + 3] += 1",
    "s = x[n:].sum()",
    "s = x[max(0, n - 2) : n + 3].sum()",
    "u[:n, 1 : n + 2] += 1",
    "u += x[None, :] * v // 2 % 3",
    "w = (u > v) & ~mask",
    "k <<= 1",
    "w = u**2",
    "w = np.hypot(np.exp(u), np.maximum(u, 0))",
    "np.add(u, v, out=u)",
    "w = np.round(u)",
    "w = np.where(u > 0.5, u, 0)",
    "w = u.clip(0, 1)",
    "s = np.allclose(u, v)",
    "w = np.roll(u, (1, n), (0, 1))",
    "w = np.diff(u, axis=0)",
    "w = np.gradient(u, 0.1, 0.2)",
    "w = u.copy()",
    "w = np.zeros_like(u)",
    "w = np.full((2, 3), 0.5)",
    "w = u.astype(np.float32)",
    "w = np.array([x, y])",
    "w = u.T + v.T",
    "w = u.reshape(-1) * 2",
    "w = np.flip(u, 0) + v",
    'w = np.pad(u, 1, "edge")',
    "w = np.stack([u, v])",
    "w = np.concatenate([x, y])",
    "w = np.outer(x, y)",
    "w = np.add.outer(x, y)",
    "w = np.triu(u) + np.eye(*u.shape)",
    "w = u.repeat(2, axis=0)",
    "s = u.sum(), u.mean(), u.std()",
    "w = u.max(axis=0)",
    "np.sum(u, axis=0, out=x)",
    "s = mask.any()",
    "w = np.linalg.norm(u, axis=1)",
    "s = np.dot(x, y)",
    "s = np.vdot(z, z)",
    "w = u @ x",
    "w = np.inner(u, x)",
    "w = u @ v.T",
    "u @= np.outer(x, y)",
    "np.matmul(u, x, out=v[:, 0])",
    "w = np.tensordot(u, v, (0, 0))",
    'w = np.einsum("ij,ij", u, v)',
    'w = np.einsum("...j,kj,k->...k", u, v, x[1:], optimize=True)',
    'np.einsum("ii->i", u[:, 1:])[:] = 0',
    "u[mask] = 0",
    "u[mask] = v[mask] + 1",
    "s = u[mask].mean()",
    "w = x[idx]",
    "w = u[idx, idx + 1]",
    "u[:, [0, -1]] = 0",
    "x[idx] += y[idx]",
    "np.add.at(x, idx, y[:4])",
    "s = x[idx[:n]].sum()",
    "x += np.abs(z) + z.real",
    "w = np.angle(z.conj()), z**3",
    "for i in range(1, 11): x[i] = max(0, y[i - 1]) + math.sqrt(abs(y[i]))",
    "for i in range(1, 12): x[i] += 0.5 * x[i - 1]",
    "for a in x: t += a",
    "if u.min() > 0: break",
    "for a, b in zip((u, v), (1, 2)): a *= b",
    "u += (lambda a, c=2: a * c)(v)",
    "model.u = model.u + 1",
    "u += 1; print(n, round(u.max(), 3))",
    "u += 1; log.append(u.copy())",
    "u += np.random.normal(0, 0, u.shape)",
]
ALSO_IN_NUMPY = [
    "w = np.sort(x)",
    "s = x.argmax()",
    "w = np.nonzero(mask)",
    "w = u[np.where(mask)]",
    "w = np.gradient(x, edge_order=2)",
    "w = np.pad(x, 1, constant_values=(1, 0))",
    "w = np.linalg.norm(u, np.inf)",
    'w = u.reshape(-1, order="F")',
    "w = np.log(z)",
    "w = np.dot(u, 2.0)",
    "w = np.ma.masked_less(u, 0.5) + 1",
    "w = u.astype(np.float16) + 1",
]
EXAMPLES = [
    *((example, runs) for cell, runs in ROWS for example in re.findall(r"`([^`]+)`", cell)),
    *((example, "compiled") for example in ALSO_COMPILED),
    *((example, "NumPy") for example in ALSO_IN_NUMPY),
]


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


class Block(NamedTuple):
    line: int
    code: str


def blocks_of(text):
    return [
        Block(text.count("\n", 0, found.start()) + 1, textwrap.dedent(found[2]))
        for found in BLOCK.finditer(text)
    ]


DOCUMENTS = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for pattern in ("*.md", "docs/**/*.md", "benchmarks/*.md", "notebooks/*.md")
    for path in sorted(ROOT.glob(pattern))
}
PAGES = {
    page: blocks
    for page, text in DOCUMENTS.items()
    if page.startswith(("README.md", "docs/")) and (blocks := blocks_of(text))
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
        if page != "README.md":
            shell.run_cell(PRELUDE, store_history=True).raise_error()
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
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_enable_x64", False)  # An example turns it on for the whole process.
    shell.cleanup()
    InteractiveShell.clear_instance()


def test_the_pages_were_found():
    names = "magic", "api", "compare", "schedule", "jax", "moving"
    assert PAGES.keys() >= {"README.md", *(f"docs/{name}.md" for name in names)}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run(run_page, page):
    if any(re.search(r"\bjax\b", block.code) for block in PAGES[page]):
        usable("jax")
    if any("-t mpi" in block.code for block in PAGES[page]):
        usable("mpi:2")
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


@pytest.mark.parametrize("page", DOCUMENTS)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", DOCUMENTS[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_every_path_for_contributors_exists(page):
    paths = re.findall(r"`([\w./]+/[\w.]*)`", DOCUMENTS[page])
    assert paths
    assert [
        path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "stencil_nb"))
    ] == []


def test_the_example_for_contributors_prints_listings(capsys):
    (block,) = re.findall(r"```python\n(.*?)```", DOCUMENTS["CONTRIBUTING.md"], re.DOTALL)
    exec(block, {})
    printed = capsys.readouterr().out
    assert (printed.count("loop n from"), printed.count("def drive")) == (2, 1)
