"""`stencil-nb lab`."""

import errno
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from support.oracle import ROOT
from support.processes import wait_for_jupyter

from stencil_nb import cli
from stencil_nb.commands import lab

FILES = {"01-first.ipynb": "one", "02-second.ipynb": "two", "03-third.ipynb": "three"}


@pytest.fixture
def source(tmp_path, monkeypatch):
    folder = tmp_path / "release"
    (folder / ".ipynb_checkpoints").mkdir(parents=True)
    for name, text in (FILES | {"notes.txt": "", ".ipynb_checkpoints/01-first.ipynb": ""}).items():
        (folder / name).write_text(text)
    monkeypatch.setattr(lab, "LESSONS", folder)
    return folder


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "Zoë's course" / "week 1"


@pytest.fixture
def copy(source, folder, capsys):
    def copy(status=0, to=folder):
        assert cli.main(["lab", str(to), "--copy-only"]) == status
        return "".join(capsys.readouterr())

    return copy


def contents(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*") if path.is_file()}


def test_lessons_are_copied_once(copy, folder):
    assert "Copied: 3 of 3" in copy()
    assert contents(folder) == FILES
    assert "Already up to date: 3 of 3" in copy()


def test_a_reader_that_has_gone_is_no_error(folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "stencil_nb", "lab", str(folder), "--copy-only"]
    done = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")
    assert list(folder.glob("*.ipynb"))


def test_a_new_release_replaces_only_what_is_untouched(copy, source, folder):
    copy()
    (folder / "01-first.ipynb").write_text("my answer")
    (folder / "02-second.ipynb").unlink()
    assert "Kept with your changes:\n    01-first.ipynb\n" in copy()
    for name in ("01-first.ipynb", "03-third.ipynb"):
        (source / name).write_text("better")
    said = copy()
    assert "changed them:\n    03-third.ipynb\n" in said and "another version:\n    01-first.ipynb\n" in said
    assert contents(folder) == FILES | {"01-first.ipynb": "my answer", "03-third.ipynb": "better"}


def test_a_file_that_the_release_no_longer_has_stays_for_the_notebooks_that_need_it(copy, source, folder):
    copy()
    (source / "03-third.ipynb").unlink()
    copy()
    assert contents(folder) == FILES


@pytest.mark.parametrize("record", ["", "[1]", '{"03-third.ipynb": 7}'])
def test_with_a_damaged_record_nothing_is_replaced(copy, source, folder, record):
    copy()
    (folder / ".stencil-nb-lessons.json").write_text(record)
    (source / "03-third.ipynb").write_text("better")
    assert "    03-third.ipynb" in copy()
    assert contents(folder) == FILES


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_whatever_has_a_lessons_name_is_kept(copy, folder, tmp_path):
    (folder / "01-first.ipynb").mkdir(parents=True)
    (folder / "02-second.ipynb").symlink_to(tmp_path / "unplugged")
    (folder / "03-third.ipynb").write_text("mine")
    assert "Copied" not in copy()
    assert contents(folder) == {"03-third.ipynb": "mine"} and not (tmp_path / "unplugged").exists()


def test_a_full_disk_leaves_no_half_of_a_lesson(copy, folder, monkeypatch):
    def fill(path, data):
        path.write_text("o")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill)
        assert "No space left" in copy(1)
    assert not list(folder.iterdir())
    assert "Copied: 3 of 3" in copy()


def test_the_lessons_own_folder_is_left_as_it_is(copy, source):
    before = sorted(source.iterdir())
    copy(to=source)
    assert sorted(source.iterdir()) == before


def test_a_file_is_no_folder(copy, source):
    assert "is a file" in copy(2, source / "notes.txt")
    assert "cannot copy" in copy(1, source / "notes.txt" / "inside")


def test_an_option_of_jupyters_needs_the_dashes(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["lab", "--no-browser"])
    assert "Arguments for JupyterLab go after --" in capsys.readouterr().err


def test_jupyterlab_opens_on_the_first_lesson(needs_lab, tmp_path, environment):
    options = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--LabApp.extension_manager=readonly"]
    log, first = tmp_path / "log", min(path.name for path in ROOT.glob("notebooks/*.ipynb"))
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "stencil_nb", "lab", "--", *options],
            cwd=tmp_path,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        server = wait_for_jupyter(process, log, environment)
        assert f"/lab/tree/{first}?token=" in log.read_text()
        assert Path(server["root_dir"]).samefile(tmp_path / "stencil-nb-lessons")
        address = f"http://127.0.0.1:{server['port']}/api/contents/{first}?token={server['token']}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
            assert json.load(answer)["content"]["cells"]
    finally:
        process.terminate()
        process.wait()
