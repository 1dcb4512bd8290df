"""The built package, installed away from the checkout with nothing but its base."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from support.oracle import ROOT

LESSONS = {path.name for path in ROOT.glob("notebooks/*.ipynb")}
BASE = ("numpy", "numba", "llvmlite", "packaging", "platformdirs")
SCRIPT = """\
import importlib.util, shutil
import numpy as np
import stencil_nb.apps, stencil_nb.fd, stencil_nb.lazy

assert not any(map(importlib.util.find_spec, ["jax", "cupy", "mpi4py", "IPython", "scipy"]))
assert not any(map(shutil.which, ["cc", "gcc", "g++", "clang", "cl"]))
u = np.arange(9.0) ** 2
for step in range(7):
    u[1:-1] = 0.5 * (u[2:] + u[:-2])
print(u.tolist())
"""


class Installation:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env", symlinks=os.name != "nt")
        self.paths = sysconfig.get_paths("venv", {"base": folder / "env", "platbase": folder / "env"})
        self.python = shutil.which("python", path=self.paths["scripts"])

    def borrow(self, packages):
        """From the tests' own environment, which saves a download."""
        for package in map(importlib.metadata.distribution, packages):
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                link = shutil.copytree if os.name == "nt" else os.symlink
                link(package.locate_file(name), Path(self.paths["purelib"], name))

    def install(self, *arguments):
        checked(sys.executable, "-m", "pip", "--python", self.python, "install", *arguments, cwd=self.folder)

    def run(self, program, *arguments):
        variables = without_checkout() | {"PATH": self.paths["scripts"], "PYTHONIOENCODING": "utf-8"}
        variables.pop("CXX", None)
        command = [shutil.which(program, path=self.paths["scripts"]), *arguments]
        return subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, encoding="utf-8")

    def check(self):
        doctor = self.run("stencil-nb", "doctor")
        assert doctor.returncode == 0, doctor.stdout + doctor.stderr
        assert re.search(r"^ok +numba +a heat kernel equals NumPy", doctor.stdout, re.M)
        for part in ("lab extra", "jax:cpu", "cupy:emulated", "mpi:2"):
            assert re.search(rf"^absent +{part}", doctor.stdout, re.M)
        assert "stencil_nb[" not in doctor.stdout

        (self.folder / "heat.py").write_text(SCRIPT)
        script = self.run("stencil-nb", "run", "heat.py", "-t", "numba")
        assert script.returncode == 0 and "7 steps" in script.stderr, script.stderr
        assert script.stdout == self.run("python", "heat.py").stdout

        lab = self.run("stencil-nb", "lab", "course")
        assert lab.returncode == 1 and "needs jupyterlab" in lab.stderr and "jupyterlab>=" in lab.stderr
        assert {path.name for path in self.folder.glob("course/[!.]*")} == LESSONS
        return lab.stderr.splitlines()[-1]


def without_checkout():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def checked(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=without_checkout(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def installation(tmp_path):
    if not os.environ.get("CI"):
        pytest.importorskip("pip")
    return Installation(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that it has only what that has."""
    if not os.environ.get("CI"):
        pytest.importorskip("hatchling")
    folder, build = tmp_path_factory.mktemp("dist"), [sys.executable, "-m", "hatchling", "build"]
    checked(*build, "-t", "sdist", "-d", folder, cwd=ROOT)
    (sdist,) = folder.iterdir()
    shutil.unpack_archive(sdist, folder, **({"filter": "data"} if sys.version_info >= (3, 12) else {}))
    checked(*build, "-t", "wheel", "-d", folder, cwd=folder / sdist.name.removesuffix(".tar.gz"))
    return next(folder.glob("*.whl"))


def test_the_wheel_is_whole_and_works_with_the_base_alone(wheel, installation):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    own = (path for path in ROOT.glob("stencil_nb/**/*.*") if "__pycache__" not in path.parts)
    lessons = {f"stencil_nb/lessons/{name}" for name in LESSONS}
    assert names == {path.relative_to(ROOT).as_posix() for path in own} | lessons
    installation.borrow(BASE)
    installation.install("--no-index", "--no-compile", wheel)
    installation.check()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["git", "editable"])
def test_with_packages_from_the_index(installation, way):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git repository")
    source = [f"git+{ROOT.as_uri()}"] if way == "git" else ["--editable", ROOT]
    installation.install("-c", ROOT / "constraints.txt", *source)
    installation.check()


@pytest.mark.slow
def test_the_command_that_lab_gives_adds_what_a_notebook_needs(wheel, installation, environment, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, environment[name])
    installation.install(wheel)
    hint = installation.check()
    variables = without_checkout() | {"PATH": installation.paths["scripts"]}
    subprocess.run(hint, shell=True, check=True, cwd=installation.folder, env=variables, capture_output=True)
    doctor = installation.run("stencil-nb", "doctor", "-t", "numba")
    assert doctor.returncode == 0 and re.search(r"^ok +lab extra", doctor.stdout, re.M), doctor.stdout
