"""The lowering to LLVM: against Numba on the same listing, at every vector width, and cached by stage."""

import ctypes
import dataclasses
import itertools
import math
import mmap
import re
import sys

import numpy as np
import pytest
from llvmlite import binding
from support import numba_oracle
from support.oracle import ROOT, forget_sites, prepare, read_case, run

from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.codegen import cache_hints, loop_nest
from stencil_nb.compile.backends.numba.llvm.processor import Processor, host
from stencil_nb.system.machine import Cache

LINUX = "x86_64-unknown-linux-gnu"
AVX2 = "+64bit,+sse4.2,+avx,+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"
PROCESSORS = {
    "SSE2": (Processor(LINUX, "x86-64", ""), r"\bmulpd\s.*%xmm"),
    "AVX2": (Processor(LINUX, "haswell", AVX2), r"vmulpd\s.*%ymm"),
    "AVX-512 of Intel": (Processor(LINUX, "skylake-avx512", AVX512), r"vmovupd\s+%ymm\d+, \(.*\{%k\d\}"),
    "AVX-512 of AMD": (Processor(LINUX, "znver4", AVX512), r"vmovupd\s+%zmm\d+, \(.*\{%k\d\}"),
    "NEON": (Processor("aarch64-unknown-linux-gnu", "generic", "+neon"), r"fmul\s+v\d+\.2d"),
}
EVERY_ACCESS = """
a = u[1:] * u[:-1] - 0.5
b = u[::-1] + u[0] * np.roll(u, 3)
c = u[::2] * 3
d = u[k] / (1 + u)
e = np.where(u > 0.5, k, -k).astype(np.int8) * np.int8(3)
f = (u.astype(np.float32) * np.float32(0.1) > 0.04) & (e > 0)
g = abs(z * z.conj() / (z + 1)) > 0.5
w[::2] = u[::2]
w[u < 0.3] = 7
low, count, some = u.min(), k.sum(), f.any()
"""


@pytest.fixture
def target():
    return "numba"


@pytest.fixture
def stages(monkeypatch, fresh_sites):
    """The source of each stage that is built."""
    sources, compile = [], jit.compile_functions

    def record(new, fast_math=False):
        sources.extend(source for source in new if "Memory(" in source)
        return compile(new, fast_math)

    monkeypatch.setattr(jit, "compile_functions", record)
    return sources


def inputs(length):
    rng = np.random.default_rng(length)
    u = rng.random(length)
    return {"u": u, "w": np.zeros(length), "k": rng.integers(-length, length, length), "z": u + 1j * u[::-1]}


def assert_numba_agrees(cell, make, monkeypatch):
    """Bit for bit, but for the order of a sum and the last place of a function such as `exp`."""
    ours, theirs, compile, sources = make(), make(), jit.compile_functions, []
    run(cell, ours, strict=True)

    def by_numba(new, fast_math=False):
        sources.extend(source for source in new if "Memory(" in source)
        pairs = zip(new, compile(new, fast_math)[0], strict=True)
        return [numba_oracle.compiled(s).address if s in sources else address for s, address in pairs], 0.0

    monkeypatch.setattr(jit, "compile_functions", by_numba)
    forget_sites()
    run(cell, theirs, strict=True)
    assert sources
    is_exact = not re.search(
        r"\b(exp|log|sin|cos|tanh|np\.\w+|add\(part)", re.sub("#.*", "", "".join(sources))
    )
    for name, want in theirs.items():
        if isinstance(want, np.ndarray | np.generic) and (is_exact or want.dtype.kind != "f"):
            np.testing.assert_array_equal(ours[name], want, name, strict=True)
        elif isinstance(want, np.ndarray | np.generic):
            within = 1000 * np.finfo(want.dtype).eps * abs(want).max()
            np.testing.assert_allclose(ours[name], want, 0, within, err_msg=name)


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/cases/basic/*.py")), ids=lambda path: path.stem)
@pytest.mark.sampled(4)
def test_numba_gets_the_same_from_the_listing(path, monkeypatch, fresh_sites):
    setup, cell, _ = read_case(path)
    assert_numba_agrees(cell, lambda: prepare(setup, path), monkeypatch)


def test_numba_gets_the_same_from_each_kind_of_access(monkeypatch, fresh_sites):
    assert_numba_agrees(EVERY_ACCESS, lambda: {"np": np, **inputs(77)}, monkeypatch)


@pytest.fixture(params=[(16, False), (32, False), (32, True), (64, True)], ids=str)
def every_width(request, monkeypatch, fresh_sites):
    """LLVM splits a vector that is too wide for this machine, and imitates its masks."""
    processor, (vector_bytes, has_masks) = dataclasses.replace(host()), request.param
    vars(processor).update(vector_bytes=vector_bytes, has_masks=has_masks)
    monkeypatch.setattr(jit, "host", lambda: processor)
    environment = f"{jit._environment()}, {vector_bytes} bytes, masks {has_masks}"
    monkeypatch.setattr(jit, "_environment", lambda: environment)
    monkeypatch.setattr(jit, "_loaded", {})


def test_every_width_and_every_end_of_a_row(every_width, matches_numpy):
    for length in [*range(3, 12), 17, 63, 64, 65, 150, 1031]:
        matches_numpy(EVERY_ACCESS, **inputs(length))


NEIGHBOURS = """
v[:, 6:-6] += u[:, :-12] - 2 * u[:, 3:-9] + 3 * u[:, 6:-6] - 5 * u[:, 7:-5] + 7 * u[:, 12:]
w[1:-1, 3:-3] = u[2:, 3:-3] - u[:-2, 3:-3] + 2 * u[1:-1, :-6] - 3 * u[1:-1, 6:] + 5 * u[1:-1, 4:-2]
"""


def between_forbidden_pages(shape, dtype, at_end):
    """Reading just past one end of it kills the process."""
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = size + -size % page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    return memory[page + at_end * (room - size) :][:size].view(dtype).reshape(shape)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_overlapping_vectors_update_once_and_stay_inside_the_array(every_width, dtype):
    for length, at_end in zip([13, 20, 21, 28, 29, 37, 133, 134, 255, 259], itertools.cycle([0, 1])):
        want = {name: np.random.default_rng(length).random((5, length)).astype(dtype) for name in "uvw"}
        got = {name: between_forbidden_pages((5, length), dtype, at_end) for name in want}
        for name, array in want.items():
            got[name][...] = array
        exec(NEIGHBOURS, {}, want)
        run(NEIGHBOURS, got, strict=True)
        for name, array in want.items():
            np.testing.assert_array_equal(got[name], array)


def test_neighbours_in_a_row_come_from_one_whole_load(stages):
    run("v[2:-2] = u[:-4] + u[1:-3] + u[2:-2] + u[3:-1] + u[4:]", {"u": np.ones(99), "v": np.ones(99)})
    code = jit.llvm_ir(stages[-1], PROCESSORS["AVX-512 of AMD"][0])
    assert (code.count("= load <8 x double>"), code.count("= load <2 x double>")) == (1, 2)


def test_only_the_leading_row_of_a_large_array_is_fetched_ahead(stages, matches_numpy, monkeypatch):
    monkeypatch.setattr("stencil_nb.system.machine.own_caches", lambda: (Cache(1 << 15), Cache(8 << 20)))
    cell = "v[1:-1] = u[2:] + u[:-2] + u[1:-1] * row"
    matches_numpy(cell, u=np.ones((1030, 512)), v=np.ones((1030, 512)), row=np.ones(512))
    assert sorted(re.findall(r"fetch_ahead\((.*)\)", stages[-1])) == ["u, (i + 1, j)", "v, (i, j)"]
    matches_numpy(cell, u=np.ones((30, 512)), v=np.ones((30, 512)), row=np.ones(512))
    assert "fetch_ahead" not in stages[-1]


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_width_comes_from_the_processor(name, stages):
    processor, pattern = PROCESSORS[name]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    run("v[1:-1] = 0.25 * (u[2:] + u[:-2]) + u[1:-1]", {"u": np.ones(99), "v": np.ones(99)}, strict=True)
    code = jit.assembly(stages[-1], processor)
    assert re.search(pattern, code)
    assert not re.search(r"fn?m(la|ls|add|sub)", code)
    run(EVERY_ACCESS + "y = np.exp(u) + np.sin(u) + np.tan(u)", {"np": np, **inputs(40)}, strict=True)
    assert all("ret" in jit.assembly(source, processor) for source in stages)


@pytest.fixture
def compiled_stages(monkeypatch, tmp_path, fresh_sites):
    """Run a cell, and count the stages that reach LLVM."""
    texts, compile = [], jit._compile
    monkeypatch.setenv("STENCIL_NB_CACHE", str(tmp_path))
    monkeypatch.setattr(jit, "_loaded", {})
    monkeypatch.setattr(jit, "_compile", lambda text, *rest: texts.append(text) or compile(text, *rest))

    def count(lines, shape=(40, 50)):
        texts.clear()
        fields = {name: np.ones(shape) for name in "abcdpqrs"}
        run("for n in range(5):\n    " + "\n    ".join(lines), {"np": np, **fields}, strict=True)
        return sum("%record" in text for text in texts), len(texts)

    return count


STEP = [
    "b[1:-1] = 0.25 * (a[2:] + a[:-2])",
    "c[:, 1:] = b[:, 1:] - 0.5 * b[:, :-1]",
    "d[1:] = np.sqrt(abs(c[:-1]))",
    "a[:-1] = d[1:] / 3.0",
]


def test_an_edit_compiles_only_the_stage_that_it_changes(compiled_stages):
    assert compiled_stages(STEP)[0] == len(STEP)
    assert compiled_stages([*STEP[:2], "d[1:] = np.sqrt(c[:-1] * c[:-1])", STEP[3]])[0] == 1


def test_other_sizes_constants_names_and_comments_compile_nothing(compiled_stages):
    compiled_stages(STEP)
    renamed = [re.sub(r"\b[abcd]\b", lambda m: "pqrs"["abcd".index(m[0])], line) for line in STEP]
    assert compiled_stages(STEP, (33, 71)) == (0, 0)
    assert compiled_stages([line.replace("0.25", "0.3").replace("3.0", "7.0") for line in STEP]) == (0, 0)
    assert compiled_stages(["# Smooth", *renamed]) == (0, 0)


@pytest.mark.parametrize(
    "lines",
    [
        ["b[1:-1] = a[2:] + a[:-2] - {} * a[1:-1]"],
        ["b[:] = np.where(a > {}, a, -a).astype(np.float32) / {}"],
        ["b[:] = a.astype(np.int8) == {}"],
        ["b[:] = a / ({} + a.max())"],
        ["for k in range({}0): a[1:] += b[1:]"],
        ["a += 1", "if n % {} == 0: b += a"],
    ],
)
def test_a_new_number_in_the_source_compiles_nothing(compiled_stages, lines):
    assert compiled_stages([line.replace("{}", "3") for line in lines])[0]
    assert compiled_stages([line.replace("{}", "5") for line in lines]) == (0, 0)


def test_a_divisor_is_spelt_out_only_where_that_saves_the_division(stages, matches_numpy):
    matches_numpy("a = u / 4\nb = u / 3\nc = k // 7", u=np.arange(9.0), k=np.arange(-4, 5))
    code = re.sub("#.*", "", "".join(stages))
    assert "/ 4.0" in code
    assert "/ 3.0" not in code
    assert ", 7)" in code


def test_equal_stages_compile_once(compiled_stages):
    lines = [f"{new}[1:-1] = {old}[2:] - {old}[:-2]" for old, new in itertools.pairwise("abcdpqrs")]
    assert compiled_stages(lines)[0] == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_wide_stencils_offsets_are_part_of_its_text(every_width, stages, matches_numpy, dtype):
    terms = " + ".join(f"{k + 1} * u[{k}:{k - 38 or None}]" for k in range(39))
    for length in (40, 61, 300):
        matches_numpy(f"v[19:-19] = {terms}", u=inputs(length)["u"].astype(dtype), v=np.zeros(length, dtype))
    assert all(f"u[i {offset}]" in stages[-1] for offset in ("- 19", "+ 19"))


@pytest.mark.parametrize("every_width", [(64, True)], indirect=True)
@pytest.mark.parametrize("dtype", ["f8", "f4", "u1"])
def test_a_single_pass_stores_past_the_cache(
    every_width, stages, matches_numpy, eager_threads, monkeypatch, dtype
):
    monkeypatch.setattr(loop_nest, "host", jit.host)
    monkeypatch.setattr(cache_hints, "own_caches", lambda: [Cache(1000)])
    u = np.random.default_rng(0).integers(0, 3, (9, 1031)).astype(dtype)
    for store, schedule, streams in [("=", "depth=1", True), ("+=", "depth=1", False), ("=", "", False)]:
        cell = f"for n in range(4): v[1:, 1:] {store} u[:-1, 1:] + u[1:, :-1]; u, v = v, u"
        matches_numpy(cell, u=u, v=u.copy(), schedule=schedule, threads=2)
        assert ("!nontemporal" in jit.llvm_ir(stages[-1])) == streams
