"""`make gpu` and its benchmark, on the emulator, with only the packages that a GPU node has."""

import os
import re
import subprocess
import sys
import types

import pytest
from support.oracle import ROOT, usable

from stencil_nb.bench.cell_files import WORKLOADS, workload
from stencil_nb.compile.backends.cuda.devices import nvrtc

ONLY_THE_BARE_PACKAGES = """
import sys

sys.modules.update(dict.fromkeys("IPython bokeh ipywidgets anywidget traitlets nbformat playwright".split()))
sys.modules.update(dict.fromkeys("platformdirs matplotlib tqdm mpi4py pandas xarray xdist".split()))
"""


@pytest.fixture
def bare(tmp_path):
    usable("cupy:emulated"), usable("jax:cpu")
    (tmp_path / "sitecustomize.py").write_text(ONLY_THE_BARE_PACKAGES)
    paths = os.pathsep.join(map(str, (tmp_path, ROOT, ROOT / "tests")))
    environment = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(*command, **more):
        return subprocess.run(command, cwd=ROOT, env=environment | more, capture_output=True, text=True)

    return run


def test_make_gpu(bare):
    done = bare("make", "gpu", f"PYTHON={sys.executable}", "ARGS=--emulated")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\| `jacobi2d` \| 13( \| [0-9.e+-]+){7} \|", done.stdout)
    assert "Cells on CuPy: 1 passed\nCells on JAX: 1 passed\nOther tests: " in done.stdout


@pytest.mark.slow
def test_every_contender_gets_every_workload_right(bare):
    done = bare(sys.executable, "benchmarks/gpu.py", "--emulated", "--seconds", "1500")
    assert done.returncode == 0 and done.stdout.count("` | 13 |") == 10, done.stdout + done.stderr


@pytest.mark.slow
def test_the_gpus_tests_can_be_collected_and_those_past_the_deadline_are_counted(bare, tmp_path):
    script = "import gpu_suite; print(*gpu_suite.TESTS)"
    folders = bare(sys.executable, "-c", script, PYTHONPATH="benchmarks").stdout.split()
    options = (
        "-p",
        "support.budget",
        "--share=1/2",
        "--until=0",
        f"--outcomes={tmp_path}/outcomes",
        "-m",
        "gpu",
    )
    done = bare(sys.executable, "-m", "pytest", *options, *folders)
    lines = (tmp_path / "outcomes").read_text().splitlines()
    assert done.returncode == 0, done.stdout
    assert len(lines) > 400 and all(line.endswith("\tnot reached") for line in lines)


@pytest.mark.slow
def test_without_a_card_it_says_so(bare):
    done = bare(sys.executable, "benchmarks/gpu_suite.py", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "There is no GPU" in done.stderr


@pytest.mark.slow
def test_nvrtc_compiles_the_hand_written_kernels(monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import gpu_by_hand

    built = []
    card = types.SimpleNamespace(load=lambda source, *_: built.append(nvrtc.compile_source(source, "sm_75")))
    for name in WORKLOADS:
        gpu_by_hand.contender(name, card, workload(name, (13, 2))[1](), ())
    assert len(built) == len(WORKLOADS) - 2 and all(each.usage for each in built)


def test_what_overruns_is_ended(bare):
    done = bare(sys.executable, "benchmarks/gpu_suite.py", "--emulated", "--seconds", "0.1")
    assert done.returncode == 1 and "The benchmark was ended" in done.stdout
