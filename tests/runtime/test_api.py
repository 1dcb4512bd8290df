"""`run`, `@stencil`, `targets`, the report and the caches."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cases import run_workload
from support.oracle import ROOT, run

import stencil_nb
from stencil_nb.system.machine import cgroup_quota, default_threads

HEAT = "for _ in range(nt):\n    u[1:-1] += c * (u[2:] - 2 * u[1:-1] + u[:-2])\n"


def diffuse(u, steps, c=0.25):
    """Smooth in place."""
    for _ in range(steps):
        u[1:-1] += c * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u.max()


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, check=True, capture_output=True, text=True
    ).stdout


@pytest.mark.parametrize("decorate", [stencil_nb.stencil(strict=True), stencil_nb.stencil(target="numba")])
def test_a_decorated_function(decorate):
    compiled = decorate(diffuse)
    u, want = np.arange(9.0) ** 2 % 5, np.arange(9.0) ** 2 % 5
    assert compiled(u, steps=4) == diffuse(want, 4)
    assert np.array_equal(u, want)
    assert (compiled.__name__, compiled.__doc__, compiled.report.steps) == ("diffuse", "Smooth in place.", 4)
    assert compiled.report.kernels
    with pytest.raises(TypeError, match=r"diffuse\(\) missing 1 required positional argument: 'steps'"):
        compiled(u)


def test_two_threads_call_one_function():
    compiled = stencil_nb.stencil(threads=2, strict=True)(diffuse)
    fields = [np.random.default_rng(seed).random(300_000) for seed in range(4)]
    want = [diffuse(u.copy(), 9) for u in fields]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compiled, fields, [9] * 4)) == want


def test_targets():
    listed = {target.name: target for target in stencil_nb.targets()}
    assert all(listed[name].available for name in ("auto", "numpy", "numba"))
    assert all(target.reason for target in listed.values() if not target.available)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "nunba"}, "unknown target 'nunba'. Did you mean 'numba'"),
        ({"target": "cupy:99"}, "target 'cupy:99' is not available"),
        ({"threads": 0}, "threads must be a whole number from 1"),
        ({"threads": "2"}, "threads must be a whole number from 1"),
    ],
)
def test_bad_options_run_nothing(options, message):
    namespace = {}
    with pytest.raises(ValueError, match=message):
        run("x = 1", namespace, **options)
    assert not namespace


def test_import_loads_no_back_end_and_no_notebook():
    assert (
        python("import sys, stencil_nb; print({'numba', 'IPython', 'bokeh'} & set(sys.modules))") == "set()\n"
    )


@pytest.mark.parametrize("target", ["numba", "numpy"])
@pytest.mark.parametrize(
    ("name", "elements"),
    [
        ("heat3d", 3 * 20**3),
        ("heat3d_fluxes", 3 * 20**3),
        ("jacobi2d", 2 * 20**2),
        ("acoustic3d", 2 * 20**3 + 6 * 21 * 20**2),
    ],
)
def test_effective_bytes(name, elements, target):
    report = run_workload(name, (20, 5), target=target)
    assert (report.steps, report.effective_bytes) == (5, 5 * 8 * elements)
    assert report.throughput == report.effective_bytes / report.run_seconds / 1e9


@pytest.mark.parametrize("target", ["numba", "numpy"])
@pytest.mark.parametrize(
    ("items", "item_bytes"), [("range(10)", 0), ("[0.5] * 10", 0), ("np.linspace(0, 1, 10)", 8)]
)
def test_python_statements_in_a_step_change_no_figure(target, items, item_bytes):
    body = "\n    flux = u[1:] - u[:-1]\n    log.append(n)\n    u[1:-1] += flux[1:] - flux[:-1]"
    cell = f"for k in range(99): log.append(k)\nfor n in {items}:{body}"
    report = run(cell, {"np": np, "u": np.zeros(1000), "log": []}, target=target)
    assert (report.steps, report.effective_bytes) == (10, 10 * (2 * 8000 + item_bytes))


def test_inner_iterations_and_taken_branches_count():
    cell = "for n in range(6):\n    for _ in range(4): u += 1\n    if n % 3 == 0: v += 1"
    report = run(cell, {"u": np.zeros(100), "v": np.zeros(10)}, strict=True)
    assert report.effective_bytes == 6 * 4 * 1600 + 2 * 160


def test_coefficients_step_counts_and_sizes_compile_nothing():
    run(HEAT, {"u": np.zeros((20, 20)), "nt": 3, "c": 0.1})
    for shape, steps, c in (
        ((20, 20), 3, 0.2),
        ((20, 20), 700, 0.1),
        ((31, 57), 1, 0.1),
        ((1500, 1100), 2, 2),
    ):
        assert run(HEAT, {"u": np.zeros(shape), "nt": steps, "c": c}).compile_seconds == 0


def test_editing_a_literal_or_running_again_compiles_nothing():
    cell = "for n in range({}):\n    for _ in range({}): u *= {}\n    if n % 2: v = u + 1"
    namespace = {"u": np.ones(9)}
    run(cell.format(5, 3, 0.3), namespace)
    for literal in (0.71, 0.25, 2.0):
        assert run(cell.format(70, 8, literal), namespace).compile_seconds == 0


def test_threads_follow_the_size_of_the_grid():
    def threads(length, **options):
        return run(HEAT, {"u": np.zeros(length), "nt": 2, "c": 0.1}, **options).threads

    assert threads(500, threads=4) == 1
    assert threads(2_000_000, threads=3) == 3
    assert threads(20_000_000) == default_threads()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "150000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            1.5,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100",
            },
            3,
        ),
        ({}, np.inf),
    ],
)
def test_container_quota(tmp_path, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quota(tmp_path) == cores


def test_the_report_shows_code_and_escapes_text():
    report = run("u += 1  # <b>bold</b>\nu.sort()  # <i>", {"u": np.zeros(3)})
    assert "# line 1: u += 1  # <b>bold</b>" in report.source()
    assert "over [3]" in report.source("ir")
    assert "&lt;b&gt;bold" in report._repr_html_()
    assert "<i>" not in report._repr_html_()
    with pytest.raises(ValueError, match="Did you mean 'mpi'"):
        report.source("mpj")


@pytest.mark.parametrize(
    ("depth", "cause"), [(4, "because several steps share"), (1, "where data stays in cache")]
)
def test_the_report_says_why_throughput_passes_the_bandwidth(depth, cause, monkeypatch):
    monkeypatch.setattr("stencil_nb.runtime.session.report.copy_bandwidth", lambda threads: 1e-9)
    cell, names = "for _ in range(9): u[1:-1] = u[2:] - u[:-2]", {"u": np.ones((60, 60))}
    assert f"passes 100% {cause}" in repr(stencil_nb.run(cell, names, "numba", schedule=f"depth={depth}"))
