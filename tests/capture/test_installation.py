"""Library code is told from the user's in each way that Python is installed."""

import json
import ntpath
import os
import posixpath
import subprocess
import threading
import venv

import numpy as np
import pytest

from stencil_nb import apps, fd
from stencil_nb.compile.capture.state import installation, source
from stencil_nb.compile.capture.state.installation import Installation

CONDA = ["/opt/conda/envs/a/lib/python3.12", "/opt/conda/envs/a/lib/python312.zip"]
DEBIAN = ["/usr/lib/python3.11", "/usr/local/lib/python3.11/dist-packages"]
VENV = ["/usr/lib/python3.11", "/home/a/env/lib/python3.11/site-packages"]
WINDOWS = [r"C:\Python312\Lib", r"C:\Users\a\env\Lib\site-packages"]


@pytest.mark.parametrize(
    ("folders", "filename", "is_installed"),
    [
        (CONDA, "/opt/conda/envs/a/lib/python3.12/threading.py", True),
        (CONDA, "/opt/conda/envs/a/bin/../lib/python3.12/threading.py", True),
        (CONDA, "/opt/conda/envs/a/lib/python312.zip/threading.pyc", True),
        (CONDA, "/opt/conda/lib/python3.12/site-packages/numpy/__init__.py", True),
        (CONDA, "/opt/conda/envs/a/project/heat.py", False),
        (CONDA, "/opt/conda/envs/a/lib/python3.12/../../heat.py", False),
        (DEBIAN, "/usr/lib/python3/dist-packages/scipy/__init__.py", True),
        (DEBIAN, "/home/a/.local/lib/python3.11/site-packages/tqdm/std.py", True),
        (DEBIAN, "/usr/lib/python3.11-lessons/heat.py", False),
        (VENV, "/home/a/env/heat.py", False),
        (VENV, "/home/a/env/src/editable/heat.py", False),
        (VENV, "/home/a/env/lib/python3.11/site-packages-old/heat.py", False),
        (VENV, "/home/a/my-site-packages/heat.py", False),
        (VENV, "/home/a/site-packages.py", False),
        (VENV, "/tmp/ipykernel_7/123.py", False),
        (VENV, "<frozen importlib._bootstrap>", True),
        (VENV, "<ipython-input-1-abc>", False),
        (VENV, "heat.py", False),
        (VENV, "", False),
        (WINDOWS, r"c:\python312\lib\threading.py", True),
        (WINDOWS, "C:/Python312/Lib/threading.py", True),
        (WINDOWS, r"C:\Users\a\AppData\Roaming\Python\Python312\Site-Packages\tqdm\std.py", True),
        (WINDOWS, r"C:\Python312\Library\heat.py", False),
        (WINDOWS, r"C:\Users\a\env\heat.py", False),
        (WINDOWS, r"\\server\share\heat.py", False),
    ],
)
def test_layouts(folders, filename, is_installed):
    paths = ntpath if folders is WINDOWS else posixpath
    assert Installation(folders, paths).holds(filename) == is_installed


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_a_prefix_behind_a_link(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    (real / "lib").mkdir(parents=True)
    link.symlink_to(real)
    for known, used in ((real, link), (link, real)):
        holds = Installation([str(known / "lib")]).holds
        assert holds(str(used / "lib/threading.py")) and not holds(str(used / "heat.py"))


def test_this_python():
    assert all(source.is_installed_file(module.__file__) for module in (threading, np))
    assert not any(map(source.is_installed_file, (__file__, fd.__file__, apps.__file__)))


def test_an_environment_with_an_editable_project_inside(tmp_path):
    builder = venv.EnvBuilder(symlinks=os.name != "nt")
    builder.create(tmp_path)
    python = builder.ensure_directories(tmp_path).env_exe
    (packages,) = {path.resolve() for path in tmp_path.rglob("site-packages")}
    (tmp_path / "src").mkdir()
    (packages / "project.pth").write_text(str(tmp_path / "src"))
    for path in (tmp_path / "src/project.py", packages / "library.py", tmp_path / "script.py"):
        path.touch()
    probe = f"""
import json, library, project, runpy, script
holds = runpy.run_path({installation.__file__!r})["this_installation"]().holds
print(json.dumps([holds(module.__file__) for module in (json, library, project, script)]))
"""
    printed = subprocess.run([python, "-c", probe], cwd=tmp_path, capture_output=True, check=True).stdout
    assert json.loads(printed) == [True, True, False, False]
