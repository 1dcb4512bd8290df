"""`stencil-nb doctor`, on this installation and on broken ones."""

import json
import os
import platform
import re
import subprocess
import sys
import types

import pytest

import stencil_nb
from stencil_nb import cli
from stencil_nb.commands import requirements
from stencil_nb.commands.doctor import packages, probe, system, trials
from stencil_nb.commands.doctor.finding import Verdict

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell and permissions")


def verdicts(output):
    return {subject: verdict for verdict, subject in re.findall(r"^(ok|absent|FAULT) +(\S+)", output, re.M)}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """The trials' processes import this text in the place of a package."""

    def stand_in(package, text):
        (tmp_path / f"{package}.py").write_text(text)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return stand_in


@pytest.fixture
def pretend_versions(monkeypatch):
    def pretend(**versions):
        real = requirements.installed_version
        for module in (requirements, packages):
            monkeypatch.setattr(module, "installed_version", lambda name: versions.get(name, real(name)))

    return pretend


@pytest.mark.slow
def test_every_available_target_is_tried(command):
    done = command("doctor")
    assert done.returncode == 0 and done.stdout.endswith("No faults.\n"), done.stdout
    found = verdicts(done.stdout)
    for target in stencil_nb.targets():
        if target.name not in ("auto", "numpy", "jax"):
            name = "mpi:2" if target.name == "mpi" else target.name
            assert found[name] == ("ok" if target.available else "absent")


def test_a_missing_target_is_a_fault_only_if_it_is_named(command):
    assert trials.check("cupy:99", False, 600).verdict is Verdict.ABSENT
    done = command("doctor", "-t", "cupy:99")
    assert (done.returncode, verdicts(done.stdout)["cupy:99"]) == (1, "FAULT")
    assert done.stdout.endswith("1 fault.\n")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("raise ImportError('needs an older NumPy')", "needs an older NumPy"),
        pytest.param("import os\nos.kill(os.getpid(), 9)", "crashed: Killed", marks=on_posix),
    ],
)
def test_a_broken_package_is_a_finding(stand_in, text, said):
    stand_in("llvmlite", text)
    finding = trials.check("numba", False, 600)
    assert finding.verdict is Verdict.FAULT and said in finding.text
    for name in ("numba", "llvmlite", "numpy"):
        same = re.escape(f"{name}=={requirements.installed_version(name)}")
        assert re.search(rf"install --force-reinstall --no-deps .*{same}.* && .*numba>=", finding.command)


def test_a_hang_is_a_finding(stand_in):
    stand_in("llvmlite", "import threading\nthreading.Event().wait()")
    finding = trials.check("numba", False, 1)
    assert finding.verdict is Verdict.FAULT and "no answer in 1 s" in finding.text


def test_a_wrong_answer_is_a_finding(monkeypatch):
    def slightly_wrong(cell, variables, target, strict):
        exec(cell, variables)
        variables["u"][5, 5] += 1e-15

    monkeypatch.setattr(probe, "run", slightly_wrong)
    assert list(probe.probe("numba")) == ["wrong"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM has a default for other processors")
def test_a_setting_that_breaks_a_target_is_named_even_if_the_kernel_is_cached(monkeypatch):
    assert trials.check("numba", False, 600).verdict is Verdict.FINE
    monkeypatch.setenv("NUMBA_CPU_NAME", "no-such-processor")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "")
    finding = trials.check("numba", False, 600)
    assert finding.verdict is Verdict.FAULT
    assert finding.command in ("unset NUMBA_CPU_NAME", 'set "NUMBA_CPU_NAME="')


@on_posix
def test_the_command_for_a_cache_that_breaks_a_target_sets_it_aside(tmp_path, monkeypatch):
    cache = tmp_path / "my cache"
    cache.mkdir()
    monkeypatch.setenv("STENCIL_NB_CACHE", str(cache))
    monkeypatch.setattr(
        trials,
        "_attempt",
        lambda _, variables, __: ("failed" if variables["STENCIL_NB_CACHE"] == str(cache) else "right", ""),
    )
    subprocess.run(trials.check("numba", False, 600).command, shell=True, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["my cache.damaged"]


@pytest.mark.parametrize(
    ("versions", "extra", "verdict", "text"),
    [
        ({"numba": "0.57.1"}, "", Verdict.FAULT, "stencil_nb needs numba>="),
        ({"numba": None}, "", Verdict.FAULT, "not installed: numba"),
        ({"numpy": "9.0"}, "", Verdict.FAULT, "numba needs numpy<"),
        ({"llvmlite": "0.1"}, "", Verdict.FAULT, "numba needs llvmlite"),
        ({"jax": None}, "jax", Verdict.ABSENT, "not installed: jax"),
    ],
)
def test_versions(pretend_versions, versions, extra, verdict, text):
    pretend_versions(**versions)
    finding = packages._versions(extra)
    assert finding.verdict is verdict and text in finding.text
    assert f"{extra or 'numba'}>=" in finding.command and "stencil_nb[" not in finding.command


@on_posix
@pytest.mark.parametrize("trouble", ["a file", "shared", "full"])
def test_the_command_for_the_cache_mends_it(trouble, tmp_path, monkeypatch):
    cache = tmp_path / "my cache"
    monkeypatch.setenv("STENCIL_NB_CACHE", str(cache))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    cache.write_text("") if trouble == "a file" else cache.mkdir()
    cache.chmod(0o777 if trouble == "shared" else 0o700)
    if trouble == "full":
        usage = {True: types.SimpleNamespace(free=1000), False: types.SimpleNamespace(free=10**9)}
        monkeypatch.setattr(system.shutil, "disk_usage", lambda folder: usage[folder == cache])
    finding = system._cache()
    assert finding.verdict is Verdict.FAULT
    script = f'{finding.command}; printf %s "$STENCIL_NB_CACHE"'
    monkeypatch.setenv("STENCIL_NB_CACHE", subprocess.check_output(script, shell=True, text=True))
    assert system._cache().verdict is Verdict.FINE


def test_the_command_for_a_kernel_of_another_python_mends_it(needs_lab, environment, monkeypatch):
    monkeypatch.setattr(os, "environ", environment | {"JUPYTER_PREFER_ENV_PATH": "0"})
    folder = os.path.join(environment["JUPYTER_DATA_DIR"], "kernels", "python3")
    os.makedirs(folder)
    with open(os.path.join(folder, "kernel.json"), "w") as file:
        json.dump({"argv": ["/old/bin/python"], "display_name": "Old", "language": "python"}, file)
    finding = packages._kernel()
    assert finding.verdict is Verdict.FAULT and finding.command.endswith("--user")
    subprocess.run(finding.command, shell=True, check=True, env=environment, capture_output=True)
    assert packages._kernel().verdict is Verdict.FINE


@pytest.mark.parametrize("arguments", [["-t", "nmba"], ["--timeout", "0"], ["--", "x"]])
def test_bad_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", *arguments])
