"""Whatever happens to the cache costs only a compile. It is private, and its size is bounded."""

import collections
import errno
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import llvmlite
import numpy as np
import pytest
from support.oracle import assert_matches, forget_sites, usable
from support.processes import finish, in_a_child, needs_fork, start

from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.llvm.processor import Processor
from stencil_nb.system import cache

posix = pytest.mark.skipif(sys.platform == "win32", reason="it has no owners, modes or locks like these")
SMOOTH = "for _ in range(3):\n    u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])"
SMOOTHING = f"""
    import numpy as np, stencil_nb, sys
    from stencil_nb.compile.backends.numba import jit
    stencil_nb.system.cache._LONGEST_WAIT = 250  # The machine may be busy.
    compile, compiles = jit._compile, []
    jit._compile = lambda *args: compiles.append(1) or compile(*args)
    print("ready", flush=True)
    sys.stdin.read()
    got, want = ({{"u": np.arange(99.0) ** 2 % 7}} for _ in range(2))
    stencil_nb.run({SMOOTH!r}, got, strict=True)
    exec({SMOOTH!r}, want)
    assert np.array_equal(got["u"], want["u"])
    print(len(compiles))
"""
DAMAGE = {
    "emptied": lambda contents: b"",
    "truncated": lambda contents: contents[: len(contents) // 2],
    "garbled": lambda contents: contents[:200] + bytes(b ^ 85 for b in contents[200:900]) + contents[900:],
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.delenv(cache.LIMIT_VARIABLE, raising=False)
    return tmp_path / "cache"


@pytest.fixture
def compiles(folder, monkeypatch, fresh_sites):
    """Check a cell against NumPy as a new process would, and count the functions that LLVM compiles."""
    compile, made = jit._compile, []
    monkeypatch.setattr(jit, "_compile", lambda *args: made.append(1) or compile(*args))

    def compiles():
        monkeypatch.setattr(jit, "_loaded", {})
        forget_sites()
        made.clear()
        assert assert_matches("u += 1", lambda: {"u": np.arange(9.0)}).kernels
        return len(made)

    return compiles


def entries(folder):
    return sorted(folder.glob("stencil_nb-*"))


def damage(folder, how):
    for path in folder.iterdir():
        path.write_bytes(DAMAGE[how](path.read_bytes()))


def failing(number):
    def fail(*args, **keywords):
        raise OSError(number, os.strerror(number))

    return fail


@posix
def test_eight_processes_compile_each_function_once_between_them(folder):
    processes = [start(SMOOTHING) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        process.stdin.close()
        process.stdin = None
    counts = [int(*finish(process)) for process in processes]
    assert sum(counts) == len(list(folder.glob("*.numba"))) > 2
    assert finish(start(SMOOTHING)) == ["ready", "0"]


@posix
def test_a_holder_that_is_stuck_or_dead_is_not_waited_for(folder, monkeypatch):
    holder = start("""
        from stencil_nb.system import cache
        cache.cached("key", "x", lambda: print("holding", flush=True) or input())
        """)
    waits, sleep = [], cache.time.sleep
    monkeypatch.setattr(cache.time, "sleep", lambda seconds: waits.append(sleep(seconds)))
    monkeypatch.setattr(cache, "_LONGEST_WAIT", 0.5)
    with holder:
        assert holder.stdout.readline() == "holding\n"
        assert (cache.cached("another key", "x", lambda: b"mine"), waits) == (b"mine", [])
        assert cache.cached("key", "x", lambda: b"mine") == b"mine"
        assert waits
        holder.kill()
    for path in entries(folder):
        path.unlink()
    waits.clear()
    assert (cache.cached("key", "x", lambda: b"anew"), waits) == (b"anew", [])


@pytest.mark.slow
def test_code_from_disk_finds_the_c_library():
    code = """
        import numpy as np, sys
        sys.path.insert(0, "tests")
        from support.oracle import assert_matches
        x = np.linspace(0.1, 1, 99)
        cell = "y = np.sin(x * 1e9) + x**x + np.arctan2(x, 1 - x) + x % 0.3 + np.exp(z) + np.sqrt(z) + abs(z)"
        print(bool(assert_matches(cell, lambda: dict(np=np, x=x, z=x + 1j), rtol=1e-12).kernels))
        """
    assert finish(start(code)) == finish(start(code)) == ["True"]


def test_damaged_machine_code_is_made_again_and_mended(compiles, folder):
    everything = compiles()
    assert (everything > 0, compiles()) == (True, 0)
    for how in DAMAGE:
        damage(folder, how)
        assert (compiles(), compiles()) == (everything, 0)


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("suffix", ["tiling", "bandwidth", "cubin"])
def test_any_damaged_entry_is_a_miss(folder, how, suffix):
    cache.cache_put("key", suffix, bytes(999))
    assert cache.cached("key", suffix, lambda: b"anew") == bytes(999)
    damage(folder, how)
    assert cache.cached("key", suffix, lambda: b"anew") == cache.cache_get("key", suffix) == b"anew"


@pytest.mark.parametrize(("target", "suffix"), [("jax:cpu", "xla"), ("cupy:emulated", "so")])
def test_the_other_targets_mend_their_entries(folder, target, suffix):
    code = f"""
        import numpy as np, stencil_nb
        u = np.arange(4.0)
        stencil_nb.run("u[1:] += u[:-1]", dict(u=u), {target!r}, strict=True)
        print(*u)
        """
    usable(target)
    assert finish(start(code)) == ["0.0", "1.0", "3.0", "5.0"]
    damage(folder, "garbled")
    garbled = {entry: entry.read_bytes() for entry in folder.glob(f"*.{suffix}")}
    assert finish(start(code)) == ["0.0", "1.0", "3.0", "5.0"]
    assert garbled and all(entry.read_bytes() != before for entry, before in garbled.items())


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.cache_put("a", "x", b"for a")
    cache.cache_put("b", "y", b"for b")
    shutil.copyfile(*entries(folder))
    assert {cache.cache_get("a", "x"), cache.cache_get("b", "y")} in ({b"for a", None}, {None, b"for b"})


@pytest.mark.parametrize("change", ["version", "processor"])
def test_code_from_another_installation_is_not_loaded(compiles, monkeypatch, request, change):
    request.addfinalizer(jit._environment.cache_clear)
    everything = compiles()
    owner, name, value = {
        "version": (llvmlite, "__version__", "99.0"),
        "processor": (jit, "host", lambda: Processor("arm64-apple-darwin", "apple-m1", "")),
    }[change]
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        jit._environment.cache_clear()
        jit._environment()
    assert compiles() == everything > 0


def test_a_read_only_cache_is_still_read(compiles, folder, monkeypatch):
    compiles()
    entries(folder)[0].unlink()
    monkeypatch.setattr(os, "open", failing(errno.EROFS))
    monkeypatch.setattr(os, "utime", failing(errno.EROFS))
    assert (compiles(), compiles()) == (1, 1)


@needs_fork
def test_a_full_disk_leaves_no_part_of_a_file(compiles, folder):
    import resource

    def run_out_of_space():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        assert compiles() > 0

    in_a_child(run_out_of_space)
    assert folder.is_dir() and not entries(folder)


@pytest.mark.parametrize("call", ["mkdir", "open", "replace"])
def test_no_space_at_any_stage_of_a_write(folder, monkeypatch, call):
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing(errno.ENOSPC))
        assert cache.cached("key", "x", lambda: b"code") == b"code"
    assert not entries(folder)


def test_jax_compiles_without_a_temporary_folder(folder, monkeypatch, fresh_sites):
    target = usable("jax:cpu")
    monkeypatch.setattr(tempfile, "mkdtemp", failing(errno.ENOSPC))
    assert assert_matches("u[3:] -= 3", lambda: {"u": np.arange(13.0)}, target=target).kernels


def test_a_cache_that_is_deleted_or_replaced_in_the_middle_of_a_run(compiles, folder, monkeypatch):
    compile = jit._compile
    monkeypatch.setattr(jit, "_compile", lambda *args: shutil.rmtree(folder, True) or compile(*args))
    assert compiles() > 1
    assert len(entries(folder)) == 1
    shutil.rmtree(folder)
    folder.write_text("not a folder")
    assert compiles() > 1


def test_a_user_without_a_home_gets_a_temporary_folder(tmp_path, monkeypatch):
    def no_home(name):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv(cache.CACHE_VARIABLE)
    monkeypatch.setattr("platformdirs.user_cache_dir", no_home)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cache.cached("key", "x", lambda: b"code") == cache.cache_get("key", "x")
    assert cache.cache_folder().parent == tmp_path


@posix
def test_only_the_user_can_read_it(folder, request):
    umask = os.umask(0)
    request.addfinalizer(lambda: os.umask(umask))
    cache.cached("key", "x", lambda: b"code")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


@posix
@pytest.mark.parametrize("fault", ["group", "world", "owner"])
def test_a_folder_that_others_control_is_neither_read_nor_written(folder, monkeypatch, caplog, fault):
    cache.cache_put("key", "x", b"theirs")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        folder.chmod(0o770 if fault == "group" else 0o707)
    assert cache.cached("key", "x", lambda: b"mine") == b"mine"
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    (message,) = caplog.messages
    assert str(folder) in message
    assert ("another user owns it" if fault == "owner" else "other users can write to it") in message


@posix
def test_a_file_that_others_can_write_is_replaced(folder):
    cache.cache_put("key", "x", b"theirs")
    entries(folder)[0].chmod(0o666)
    assert cache.cached("key", "x", lambda: b"mine") == cache.cache_get("key", "x") == b"mine"


def test_the_least_recently_used_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "1")
    folder.mkdir(0o700)
    (folder / "thesis.tex").write_bytes(bytes(2_000_000))
    for key in range(40):
        cache.cache_put(key, "x", bytes(100_000))
        os.utime(folder / cache._name(key, "x"), (key, key))
        assert cache.cache_get(0, "x")
        assert sum(path.stat().st_size for path in entries(folder)) <= 10**6
    kept = [key for key in range(1, 40) if cache.cache_get(key, "x")]
    assert kept == list(range(kept[0], 40))
    assert len(kept) >= 6
    assert (folder / "thesis.tex").exists()


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_lower_limit_holds_from_the_next_entry(folder, monkeypatch, forgotten):
    for key in range(30):
        cache.cache_put(key, "x", bytes(100_000))
    if forgotten:
        (folder / cache._USAGE).unlink()
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "1")
    cache.cache_put("last", "x", b"")
    assert 0 < sum(path.stat().st_size for path in entries(folder)) <= 10**6


def test_a_limit_of_zero_keeps_nothing_and_a_bad_one_is_named(folder, monkeypatch, caplog):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "0")
    assert (cache.cached("key", "x", lambda: b"code"), folder.exists()) == (b"code", False)
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "2 GB")
    assert cache.cached("key", "x", lambda: b"code") == cache.cache_get("key", "x")
    assert caplog.messages == ["STENCIL_NB_CACHE_MB must be a whole number, not '2 GB'. Using 512."]


def test_the_folder_is_seldom_listed(folder, monkeypatch):
    listed, iterdir = collections.Counter(), Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listed.update(["to trim"]) or iterdir(path))
    for key in range(50):
        assert cache.cached(key, "numba", lambda: b"code") == cache.cache_get(key, "numba")
    assert listed == {"to trim": 1}
