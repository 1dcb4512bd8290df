"""macOS, Windows and Arm, as far as stand-ins and LLVM's other code generators can tell."""

import ctypes
import os
import re
import subprocess
import types

import numpy as np
import pytest
from llvmlite import binding
from support.oracle import forget_sites, run

from stencil_nb.commands import shell
from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.llvm.processor import Processor
from stencil_nb.compile.capture.objects.ufuncs import UFUNCS
from stencil_nb.system import machine
from stencil_nb.system.machine import Cache

KB, MB = 1 << 10, 1 << 20
M1 = {
    "perflevel0.logicalcpu": 4,
    "perflevel0.l1dcachesize": 128 * KB,
    "perflevel0.l2cachesize": 12 * MB,
    "perflevel0.cpusperl2": 4,
    "perflevel0.name": "Performance",
    "perflevel1.logicalcpu": 4,
    "perflevel1.l2cachesize": 4 * MB,
    "perflevel1.name": "Efficiency",
    "logicalcpu": 8,
    "l1dcachesize": 64 * KB,
    "l2cachesize": 4 * MB,
    "cacheconfig": "8 1 4 0",
}
M1_CACHES = Cache(128 * KB), Cache(12 * MB, 8, 4)
NO_SLOW_CORES = M1 | {"perflevel0.name": "Super", "perflevel1.name": "Performance"}
INTEL_MAC = {"logicalcpu": 12, "l1dcachesize": 32 * KB, "l2cachesize": 256 * KB, "l3cachesize": 9 * MB}


@pytest.fixture
def target():
    return "numba"


@pytest.fixture
def pretend(monkeypatch, fresh_sites):
    """Make `machine` alone see another system, and these modules."""

    def forget():
        machine.caches.cache_clear()
        machine._apple_hardware.cache_clear()

    def pretend(system, **modules):
        forget()
        for name, module in ({"sys": types.SimpleNamespace(platform=system)} | modules).items():
            monkeypatch.setattr(machine, name, module)

    yield pretend
    forget()


def sysctl(settings):
    def answer(command, **_):
        if settings is None:
            raise FileNotFoundError(command[0])
        text = "".join(f"hw.{name}: {value}\n" for name, value in settings.items())
        return subprocess.CompletedProcess(command, 0, text.encode())

    return types.SimpleNamespace(run=answer)


@pytest.mark.parametrize(
    ("settings", "caches", "cores"),
    [
        (M1, M1_CACHES, 4),
        (NO_SLOW_CORES, M1_CACHES, 8),
        (INTEL_MAC, (Cache(32 * KB), Cache(256 * KB), Cache(9 * MB, 16, 12)), 12),
        ({}, machine._COMMON_CACHES, os.cpu_count()),
        (None, machine._COMMON_CACHES, os.cpu_count()),
    ],
)
def test_a_mac(pretend, settings, caches, cores):
    pretend("darwin", subprocess=sysctl(settings))
    assert (machine.caches(), machine.usable_cores()) == (caches, cores)


@pytest.mark.slow
def test_a_schedule_for_two_levels_of_cache(pretend, matches_numpy):
    pretend("darwin", subprocess=sysctl(M1))
    cell = "for _ in range(24):\n    v[1:-1] = 0.5 * (u[2:] + u[:-2])\n    u, v = v, u"
    report = matches_numpy(cell, "u = np.random.default_rng(0).random((1100, 1000))\nv = u.copy()")
    assert 1 < report.threads <= 4


class CacheDescriptor(ctypes.Structure):
    _fields_ = (
        ("level", ctypes.c_uint8),
        ("ways", ctypes.c_uint8),
        ("line", ctypes.c_uint16),
        ("size", ctypes.c_uint32),
        ("kind", ctypes.c_int32),
    )


class Details(ctypes.Union):
    _fields_ = ("cache", CacheDescriptor), ("reserved", ctypes.c_uint64 * 2)


class ProcessorInformation(ctypes.Structure):
    _fields_ = ("mask", ctypes.c_size_t), ("relation", ctypes.c_int32), ("details", Details)


def windows(rows, affinity):
    """`ctypes`, with functions that are called through C as kernel32's are."""
    table = b"".join(bytes(ProcessorInformation(mask, kind, Details(cache))) for mask, kind, cache in rows)
    word = ctypes.POINTER(ctypes.c_size_t)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint32))
    def information(buffer, length):
        fits = bool(buffer and table) and length[0] >= len(table)
        length[0] = len(table)
        return fits and bool(ctypes.memmove(buffer, table, len(table)))

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, word, word)
    def masks(process, own, whole):
        own[0], whole[0] = affinity
        return 1

    kernel32 = types.SimpleNamespace(GetLogicalProcessorInformation=information, GetProcessAffinityMask=masks)
    return types.SimpleNamespace(**vars(ctypes) | {"windll": types.SimpleNamespace(kernel32=kernel32)})


def test_windows(pretend):
    rows = [
        (0x03, 0, (1, 0, 0, 7, 0)),  # A core.
        (0xFF, 2, (3, 0xFF, 64, 12 * MB, 0)),
        (0x03, 2, (1, 12, 64, 48 * KB, 2)),
        (0x03, 2, (1, 8, 64, 32 * KB, 1)),  # Of instructions.
        (0x03, 2, (2, 10, 64, 1280 * KB, 0)),
        (0xF0, 2, (2, 16, 64, 2 * MB, 0)),  # Of other cores.
    ]
    pretend("win32", ctypes=windows(rows, (0b10110, 0xFF)))
    assert machine.caches() == (Cache(48 * KB, 12, 2), Cache(1280 * KB, 10, 2), Cache(12 * MB, 8, 8))
    assert machine.usable_cores() == 3
    pretend("win32", ctypes=windows([], (0, 0)))
    assert (machine.caches(), machine.usable_cores()) == (machine._COMMON_CACHES, os.cpu_count())


def test_linux_on_arm_leaves_out_the_ways_or_the_sizes(tmp_path):
    for number, files in enumerate([{"size": "64K"}, {"size": "1024K", "shared_cpu_map": "f"}, {}]):
        folder = tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{number}"
        folder.mkdir(parents=True)
        for name, text in (files | {"type": "Unified"}).items():
            (folder / name).write_text(f"{text}\n")
    assert machine.linux_caches(tmp_path) == (Cache(64 * KB), Cache(MB, 8, 4))


def test_commands_for_the_command_prompt(monkeypatch):
    monkeypatch.setattr(
        shell, "sys", types.SimpleNamespace(platform="win32", executable=r"C:\A B\python.exe")
    )
    assert shell.python("-m", "pip", "numba>=1") == r'"C:\A B\python.exe" -m pip "numba>=1"'
    assert shell.setting("CACHE", r"C:\A B") == r'set "CACHE=C:\A B"'


SYSTEMS = {
    "arm64-apple-darwin": "apple-m1",
    "aarch64-unknown-linux-gnu": "generic",
    "x86_64-pc-windows-msvc": "haswell",
}
C_FUNCTIONS = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod
    hypot ldexp log log10 log1p log2 nextafter pow rint sin sinh tan tanh trunc"""
IN_EVERY_C_LIBRARY = {name + width for name in C_FUNCTIONS.split() for width in ("", "f")}
IN_EVERY_C_LIBRARY |= {"memcpy", "memmove", "memset", "bzero", "chkstk", "chkstk_darwin", "sincos_stret"}


def functions_of(cell, **variables):
    """The source of a cell's stages and its driver, and the names of the routines."""
    texts, compile = [], jit.compile_functions
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "compile_functions", lambda new, *rest: texts.extend(new) or compile(new, *rest))
        forget_sites()
        run(cell, {"np": np, **variables}, strict=True)
    return texts


def assembly_for(triple, texts):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return "\n".join(jit.assembly(text, Processor(triple, SYSTEMS[triple], "")) for text in texts)


@pytest.fixture(scope="module")
def heat():
    cell = """
for _ in range(4):
    flux = 0.2 * (u[1:] - u[:-1]) + 0.1 * u[1:]
    u[1:-1] += flux[1:] - flux[:-1]
peak = u.max()
"""
    return functions_of(cell, u=np.ones((300, 300)))


@pytest.mark.parametrize(
    "triple", ["arm64-apple-darwin", pytest.param("aarch64-unknown-linux-gnu", marks=pytest.mark.slow)]
)
def test_on_arm_kernels_use_vectors_and_round_each_product_and_threads_order_their_memory(heat, triple):
    text = assembly_for(triple, heat)
    assert re.search(r"fmul(\.2d|\s+v\d+\.2d)", text)
    assert not re.search(r"\bfn?m(la|ls|add|sub)\b", text)
    assert re.search(r"\bldap?u?r\b", text) and re.search(r"\bstlu?r\b", text)


@pytest.fixture(scope="module")
def every_ufunc():
    x = np.linspace(0.1, 0.9, 99)
    usable = [ufunc for ufunc in UFUNCS if any(types.startswith("d") for types in ufunc.types)]
    lines = [f"{u.__name__}_{a} = np.{u.__name__}({', '.join(a * u.nin)})" for u in usable for a in "xy"]
    on_scalars = [f"for i in range(1, 99): x[i] = np.{u.__name__}({'x[i - 1], ' * u.nin})" for u in usable]
    return functions_of("\n".join([*sorted(lines), *on_scalars]), x=x, y=x.astype(np.float32))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("triple", SYSTEMS)
def test_machine_code_calls_only_what_each_system_has(heat, every_ufunc, triple):
    text = assembly_for(triple, heat + every_ufunc)
    # Far calls go through a register. Names such as __real@3ff0 are constants.
    text = re.sub(r"movabsq\s+\$(?!\w+@)|adrp\s+\w+, (?=\w+@GOTPAGE)", "call ", text)
    called = set(re.findall(r"^\s*(?:bl|callq?)\s+_*([a-z]\w+)", text, re.MULTILINE))
    called -= set(re.findall(r"^_*(\w+):", text, re.MULTILINE))
    foreign = {name for name in called if not name.startswith(("stencil_nb_", "aarch64_"))}
    assert "cbrt" in foreign
    assert foreign <= IN_EVERY_C_LIBRARY
