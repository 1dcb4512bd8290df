"""Mapped files and shared memory, where one byte can have several addresses."""

import ctypes
import mmap
import sys
from multiprocessing import shared_memory

import numpy as np
import pytest
from support.oracle import run

from stencil_nb.compile.capture.state import ownership
from stencil_nb.compile.errors import CompileError

SHIFT = "for n in range(4):\n    w[1:] = r[:-1] + 1"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what lies behind an address")


@pytest.fixture(params=["listed", "unlisted"])
def mapping(request, tmp_path, monkeypatch):
    """Maps 40 numbers of a file, on a system that lists its mappings and on one that does not."""
    if request.param == "unlisted":
        monkeypatch.setattr(ownership, "_MAPS", str(tmp_path / "absent"))

    def mapping(name, mode="r+", first=0):
        if not (tmp_path / name).exists():
            np.zeros(80).tofile(tmp_path / name)
        return np.asarray(np.memmap(tmp_path / name, float, mode, 8 * first, 40))

    return mapping


def assert_shifted_as_in_numpy(make, compiles):
    """`make` gives fresh zeros on each call."""
    want, got = make("want"), make("got")
    exec(SHIFT, want)
    run(SHIFT, got, strict=compiles)
    np.testing.assert_array_equal(got["w"], want["w"])
    if not compiles:
        assert_declined(got)


def assert_declined(namespace):
    with pytest.raises(CompileError, match="may be two mappings of the same memory"):
        run("w[:] = r", namespace, strict=True)


def test_the_same_code_tells_two_files_from_one_file_mapped_twice(mapping):
    for turn, is_one_file in enumerate([False, True, False, True]):

        def make(name, turn=turn, suffix="" if is_one_file else "other"):
            return {"w": mapping(f"{name}{turn}"), "r": mapping(f"{name}{turn}{suffix}", "r")}

        assert_shifted_as_in_numpy(make, compiles=not is_one_file)


@pytest.mark.parametrize(("first", "compiles"), [(40, True), (39, False), (1, False)])
def test_two_parts_of_a_file_compile_unless_they_meet(mapping, first, compiles):
    assert_shifted_as_in_numpy(lambda name: {"w": mapping(name), "r": mapping(name, first=first)}, compiles)


def test_views_of_one_mapping_compile(mapping):
    assert_shifted_as_in_numpy(lambda name: {"w": (w := mapping(name)), "r": w[:]}, compiles=True)


def test_read_only_mappings_of_one_file_compile(mapping):
    mapping("file")[:] = np.arange(40)
    namespace = {"a": mapping("file", "r"), "b": mapping("file", "r")}
    run("c = a + b[::-1]", namespace, strict=True)
    assert namespace["c"].tolist() == [39] * 40


def test_a_block_of_shared_memory_that_is_attached_twice_is_declined():
    made = shared_memory.SharedMemory(create=True, size=320)
    attached = shared_memory.SharedMemory(made.name)
    namespace = {"w": np.ndarray(40, buffer=made.buf), "r": np.ndarray(40, buffer=attached.buf)}
    try:
        assert_declined(namespace)
        run(SHIFT, namespace)
        assert namespace["r"].tolist() == [0, 1, 2, 3] + [4] * 36
    finally:
        made.unlink()


@on_linux
def test_separate_blocks_of_shared_memory_compile():
    assert_shifted_as_in_numpy(lambda _: {k: np.frombuffer(mmap.mmap(-1, 320)) for k in "wr"}, compiles=True)


def test_memory_is_private_whatever_view_leads_to_it(mapping):
    def views(array):
        return [array, array[::2].T, np.lib.stride_tricks.as_strided(array), np.frombuffer(array.data)]

    assert all(map(ownership.is_private, [*views(np.zeros(9)), *views(np.frombuffer(bytearray(72)))]))
    assert not any(
        map(ownership.is_private, [*views(mapping("f")), *views(np.frombuffer(mmap.mmap(-1, 72)))])
    )


@on_linux
def test_another_librarys_allocation_is_private():
    assert ownership.is_private(np.ctypeslib.as_array((ctypes.c_double * 99)()))
