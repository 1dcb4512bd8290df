"""What is particular to the XLA back end: its patterns, its listings, and leaving the user's JAX alone."""

import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from support.cases import check
from support.oracle import ROOT, prepare, read_case

import stencil_nb
from stencil_nb.compile.backends.xla.patterns import CHOICES

jax = pytest.importorskip("jax")

SMOOTH = "for _ in range(nt):\n    u[1:-1] += nu * (u[2:] - 2 * u[1:-1] + u[:-2])"
WORKLOADS = ROOT / "stencil_nb/bench/workloads"


@pytest.fixture
def target():
    return "jax:cpu"


def smooth(target="jax:cpu", **variables):
    return stencil_nb.run(SMOOTH, {"u": np.arange(9.0) ** 2, "nu": 0.1, "nt": 3} | variables, target)


def report_of(workload, size):
    path = WORKLOADS / f"{workload}.py"
    setup, cell, _ = read_case(path)
    return stencil_nb.run(cell, prepare(setup, path, size=size), "jax:cpu", strict=True)


def in_a_new_process(code, **environment):
    header = f"import jax, numpy as np, os, stencil_nb\nSMOOTH = {SMOOTH!r}\n"
    header += "def smooth(): return stencil_nb.run(SMOOTH, dict(u=np.ones(9), nu=0.1, nt=3), 'jax')\n"
    command = [sys.executable, "-c", header + textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize("setting", [f"{name}={choice}" for name in CHOICES for choice in CHOICES[name]])
@pytest.mark.sampled(2)
def test_no_pattern_changes_a_result(matches_numpy, setting, monkeypatch, fresh_sites):
    monkeypatch.setenv("STENCIL_NB_XLA", f"writes=select {setting}")
    cell = """
        for n in range(7):
            v[1:-1, 1:-1] = u[2:, 1:-1] - u[1:-1, :-2] + np.roll(u, 2, 1)[1:-1, 1:-1]
            v[0], v[:, -1] = v[1], v[:, -2]
            v[1:] -= u[:-1] / 3
            v[1:-1:2, 1::3] = v[2::2, :-1:3] + u[::2, ::3][:4, :3]
            v[1::2, ::2] += u[:4, :5]
            v[::2, 1:] *= 0.5
            u, v = v, u
        """
    rng = np.random.default_rng(0)
    matches_numpy(cell, u=rng.random((9, 9)), v=rng.random((9, 9)))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize(
    "copy", ["new = old.copy()", "new[:] = old", "new = old * 1 + 0 * other", "new = np.maximum(old, old)"]
)
def test_a_copy_is_updated_from_its_original(matches_numpy, copy, dtype):
    cell = f"for n in range(6):\n    {copy}\n    new[1:] = old[:-1] + n\n    old = new + other"
    arrays = {name: np.arange(200_000, dtype=dtype) % len(name) for name in ("old", "other", "new")}
    matches_numpy(cell, **arrays)


@pytest.mark.parametrize("path", sorted(WORKLOADS.glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.sampled(3)
def test_the_patterns_for_accelerators_on_the_cpu(path, monkeypatch, fresh_sites):
    monkeypatch.setenv("STENCIL_NB_XLA", "writes=select boundaries=merged rolls=concatenate")
    check(path, "jax:cpu", size=(13, 3))


def test_an_unknown_pattern_is_refused(monkeypatch, fresh_sites):
    monkeypatch.setenv("STENCIL_NB_XLA", "writes=fast")
    with pytest.raises(ValueError, match=r"writes=fast.*writes=by_size"):
        smooth()


@pytest.mark.parametrize(
    ("workload", "side"), [("heat3d", 40), ("acoustic3d", 40), ("jacobi2d", 300), ("red_black", 301)]
)
def test_the_time_loop_neither_copies_nor_scatters(workload, side):
    blocks = report_of(workload, (side, 4)).source("hlo").split("\n\n")
    steady = max(blocks, key=lambda block: len(re.findall(rf",{side}\]\S* fusion\(", block)))
    assert re.search(rf",{side}\]\S* fusion\(", steady)
    assert not re.search(rf",{side}\]\S* copy\(", steady)
    assert not any(" scatter(" in block for block in blocks)


def test_steps_and_coefficients_are_arguments():
    smooth()
    assert smooth(nt=10_000, nu=0.2).compile_seconds == 0


def test_division_stays_division(matches_numpy):
    matches_numpy("cell = (x / h).astype(int)\nwhole = (x / 49 == 1)", x=np.arange(200.0), h=49.0)


def test_large_arrays_of_any_layout_keep_their_memory(matches_numpy):
    setup = """
        base = np.random.default_rng(0).random((1500, 1501))
        u, v = base[::-1, 1::2].T, base[:, ::2].copy()
        """
    matches_numpy("for _ in range(3):\n    u[1:] += u[:-1]\n    v *= 2", setup)


def test_listings_for_platforms_that_are_not_here():
    report = smooth("numba", u=np.ones(9, np.float32))
    for platform in ("cpu", "cuda", "rocm", "tpu"):
        text = report.source(f"stablehlo:{platform}")
        assert text.startswith(f"// StableHLO for {platform}\nmodule")
        assert "stablehlo.while" in text
    assert "ENTRY" in report.source("hlo")
    assert "# line 2: u[1:-1] += nu" in report.source("jax:tpu")


def test_a_tpu_refuses_float64(monkeypatch, fresh_sites):
    from stencil_nb.compile.backends.xla.run.devices import device_for

    message = r"a TPU has no float64 arithmetic, and u is float64\. Make the arrays float32"
    assert re.search(message, smooth("numba").source("stablehlo:tpu"))
    monkeypatch.setattr(device_for(tuple(jax.devices("cpu"))), "platform", "tpu")
    u = np.ones(9)
    with pytest.raises(ValueError, match=message):
        smooth(u=u)
    assert (u == 1).all()


def test_the_users_strict_settings_do_not_reach_generated_code(matches_numpy):
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        matches_numpy("for n in range(3): u[1:] = u[:-1] * row + n", u=np.ones((4, 3)), row=np.arange(3))


def test_jax_is_left_as_it_was_and_its_cache_is_used(tmp_path):
    code = """
        before, hits = (dict(jax.config.values), dict(os.environ)), []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
        smooth()
        print(before == (dict(jax.config.values), dict(os.environ)), any(hits), jax.numpy.ones(1).dtype)
        """
    assert in_a_new_process(code, STENCIL_NB_CACHE=str(tmp_path)) == ["True", "False", "float32"]
    assert in_a_new_process(code, STENCIL_NB_CACHE=str(tmp_path)) == ["True", "True", "float32"]


def test_without_jax_its_source_is_shown_and_the_target_says_what_to_install():
    code = """
        import sys
        sys.modules["jax"] = None
        report = stencil_nb.run(SMOOTH, dict(u=np.ones(9), nu=0.1, nt=3), "numba")
        print("def advance" in report.source("jax"))
        print(next(target.reason for target in stencil_nb.targets() if target.name == "jax"))
        """
    assert " ".join(in_a_new_process(code)) == "True JAX is not installed: run `pip install jax`"
