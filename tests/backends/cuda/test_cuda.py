"""What is particular to the CUDA back end, on the emulator and with NVRTC."""

import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.oracle import prepare, usable

import stencil_nb
from stencil_nb import cli
from stencil_nb.bench.cell_files import WORKLOADS, workload
from stencil_nb.compile.backends.cuda import availability
from stencil_nb.compile.backends.cuda.codegen import layout
from stencil_nb.compile.backends.cuda.codegen.launch_shape import launch_shape
from stencil_nb.compile.backends.cuda.devices.protocol import Properties
from stencil_nb.compile.capture.objects.ufuncs import UFUNCS

rng = np.random.default_rng(0)


@pytest.fixture(params=["cupy:emulated", pytest.param("cupy", marks=pytest.mark.gpu)])
def target(request):
    return usable(request.param)


@pytest.fixture
def emulator():
    return availability.hardware(usable("cupy:emulated").partition(":")[2])


@pytest.fixture
def needs_nvrtc():
    if not os.environ.get("CI"):
        pytest.importorskip("cupy")


# CUDA's own `exp` is written with fused multiply-adds.
@pytest.mark.parametrize(("name", "has_fma"), [(name, name == "flame") for name in WORKLOADS])
def test_nvrtc_compiles_each_workload_for_sm_90_with_no_spills(name, has_fma, needs_nvrtc, on_reference):
    cell, namespace = workload(name, (21, 2))
    report = stencil_nb.run(cell, namespace(), "numba", strict=True, schedule="depth=1")
    ptx = report.source("ptx:sm_90")
    usage = re.findall(r"^// (\w+): (\d+) registers, (\d+) bytes spilled", ptx, re.MULTILINE)
    assert len(usage) == report.source("cupy").count("__global__") > 1
    assert all(spilled == "0" for _, _, spilled in usage)
    assert ".target sm_90" in ptx and ".local" not in ptx
    assert bool(re.search(r"fma\.|\.ftz", ptx)) == has_fma


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex64", "int8", "uint64", "bool"])
@pytest.mark.sampled(3)
def test_nvrtc_compiles_every_operation(dtype, needs_nvrtc, on_reference):

    lines = [f"r = np.{ufunc.__name__}({'x, x[::-1]' if ufunc.nin == 2 else 'x'})" for ufunc in UFUNCS]
    lines += ["r = x.sum(), x.any(), x.max(), x.min()", "r = x.reshape(2, -1).sum(axis=1)", "x[k] = x[1]"]
    cell = "\n".join(
        f"try: {line.replace('r =', f'r{n} =')}\nexcept TypeError: pass"
        for n, line in enumerate(sorted(lines))
    )
    with np.errstate(all="ignore"):
        report = stencil_nb.run(cell, {"np": np, "x": np.ones(600, dtype), "k": np.arange(3)}, "numba")
    assert report.source("ptx").count("// PTX for sm_90") > 15


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("heat3d", 1),
        ("heat3d_fluxes", 1),
        ("gray_scott", 1),
        ("jacobi2d", 2),
        ("acoustic3d", 2),
        ("cavity_small", 4),
    ],
)
def test_statements_and_boundaries_share_launches_and_a_new_size_compiles_nothing(name, launches, target):
    def run(size):
        cell, namespace = workload(name, size)
        return stencil_nb.run(cell, namespace(), target, strict=True, schedule="depth=1")

    assert run((21, 2)).source().count("__global__") - 1 <= launches
    assert run((45, 3)).compile_seconds == 0


@pytest.mark.parametrize(
    "shape", [(1,), (70_000,), (70_001, 2), (2, 70_001), (3, 70_001, 1), (5, 3, 4, 2, 7)]
)
def test_any_shape(matches_numpy, shape):
    cell = """
        for _ in range(3):
            u[1:] += 0.5 * u[:-1]
            v = u[::-1] * 2
            top, last = v.max(), v.max(axis=-1)
        """
    matches_numpy(cell, u=rng.random(shape))


@pytest.mark.parametrize("shape", [(2**33,), (2**17, 2**17), (70_000, 70_000, 3), (512, 512, 512), (3, 5)])
def test_a_launch_covers_its_box_within_the_limits_of_a_grid(shape):
    launch = launch_shape(shape, Properties())
    assert np.prod(shape, dtype=float) <= launch.blocks * 256 * launch.coarsening
    assert launch.blocks * 256 < 2**32


def test_wide_indices(matches_numpy, monkeypatch, fresh_sites):
    monkeypatch.setattr(layout, "NARROW_LIMIT", 100)
    cell = "for n in range(3):\n    u[1:-1] += np.roll(u, 1, 1)[2:] - u[:-2]\n    u[k] = u[n].max()"
    assert (
        "typedef long long Index"
        in matches_numpy(cell, u=rng.random((20, 9)), k=np.array([3, 7, 3])).source()
    )


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    namespace = {"u": np.zeros((2**16 + 3, 2**15), np.int8)}
    stencil_nb.run(
        "for _ in range(2):\n    u[1:] += 1\n    total = u.sum()", namespace, usable("cupy"), strict=True
    )
    assert (namespace["total"], namespace["u"][-1, -1]) == (2 * (2**16 + 2) * 2**15, 2)


def test_a_sum_is_the_same_on_any_device_and_in_any_order(emulator, monkeypatch, fresh_sites):
    x, totals = rng.standard_normal((301, 517)) * 1e6, set()
    for number in (1, 132):
        monkeypatch.setattr(emulator, "properties", Properties(number, 256))
        monkeypatch.setattr(emulator, "seed", number)
        namespace = {"x": x}
        stencil_nb.run(f"total = x.sum()  # {number}", namespace, "cupy:emulated")
        totals.add(namespace["total"])
    assert totals == {np.float64(math.fsum(x.ravel()))}


def test_the_report_owns_up_to_a_serial_loop_and_to_emulation(matches_numpy, target):
    cell = "for _ in range(2):\n    for i in range(1, 9):\n        u[i] += 0.5 * u[i - 1]\n    u *= 0.5"
    report = matches_numpy(cell, u=rng.random(9))
    assert "The loop on line 2 ran serially" in repr(report)
    assert ("emulat" in repr(report) and "GB/s" not in repr(report)) == (target == "cupy:emulated")
    assert "serially" not in repr(matches_numpy(cell.replace("i - 1", "i"), u=rng.random(9)))


def test_names_and_comments_that_mean_something_in_c(matches_numpy):
    setup = "int, linux, NAN, Δt, state, double, i, __x = (np.full(4, k + 0.5) for k in range(8))"
    cell = r"""
        for this in range(2):
            int += linux * NAN - Δt \
                + state  # */ ??/
            double -= i * __x + this
        """
    matches_numpy(cell, setup)


@pytest.mark.parametrize("resident", ["on", "off"])
def test_names_that_the_generated_functions_have_too(matches_numpy, resident):
    setup = "sizes, block, blocks, go_on, resident, unroll, turn = (np.full(90, k + 0.5) for k in range(7))"
    cell = """
        for finished in range(2):
            sizes += block * blocks - go_on
            resident[:4] = sizes[-4:] + unroll[:4] * turn[:4] + sizes[1:9].max() + finished
        """
    matches_numpy(cell, setup, schedule=f"resident={resident}")


def test_running_out_of_memory_says_how_much_and_loses_nothing(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "capacity", emulator.capacity - emulator.free_bytes() + 200_000)
    namespace = prepare("small, large = np.zeros(1000), np.ones(20_000)")
    cell = "for _ in range(3): small += 1\nfor _ in range(3): large[1:] += large[:-1]"
    with pytest.raises(MemoryError, match=r"needs 320,000 bytes, and \d{3},\d{3} are free"):
        stencil_nb.run(cell, namespace, "cupy:emulated")
    assert (namespace["small"] == 3).all() and (namespace["large"] == 1).all()


def test_bench(target, capsys):
    cli.main(["bench", "-t", target, "-t", "numba", "-w", "heat3d", "--size", "12,3", "--rounds", "1"])
    ours, numba = (row.split(" | ") for row in capsys.readouterr().out.splitlines()[2:])
    assert ours[1].startswith(target) and float(numba[5]) > 0
    assert (ours[5] == "") == (target == "cupy:emulated")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WORKLOADS, "others"])
def test_hipcc_compiles_each_workload_for_amd(name, tmp_path, on_reference):
    if not shutil.which("hipcc"):
        pytest.skip("hipcc is not installed")
    if name == "others":
        cell = "for _ in range(2):\n    z[k] = np.exp(z[1:4]) / z.sum()\n    m = (x // 3 % 2).max(axis=-1)"
        variables = {"np": np, "z": np.ones(9, complex), "k": np.arange(3), "x": np.ones((3, 300))}
    else:
        cell, namespace = workload(name, (21, 2))
        variables = namespace()
    (tmp_path / "kernels.hip").write_text(stencil_nb.run(cell, variables, "numba").source("cupy"))
    options = "--genco --offload-arch=gfx90a -std=c++17 -ffp-contract=off -include hip/hip_runtime.h"
    headers = f"-I{Path(layout.__file__).parent}"
    command = ["hipcc", *options.split(), headers, "kernels.hip", "-o", "kernels.co"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HIP_PLATFORM": "amd"}, check=True)
    assert b"control" in (tmp_path / "kernels.co").read_bytes()


def test_copies_that_are_not_in_use_make_room(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "capacity", emulator.capacity - emulator.free_bytes() + 1_000_000)
    fields = [np.ones(50_000) for _ in range(6)]
    stencil_nb.run(
        "for f in fields:\n    f *= 2\n    print(*[], end='')", {"fields": fields}, "cupy:emulated"
    )
    assert all((field == 2).all() for field in fields)


@pytest.mark.parametrize(
    ("line", "is_inside"),
    [
        ("centre = p.mean(axis=0)", True),
        ("for i in range(1, 300): p[i] -= 0.5 * p[i - 1]\n    i = 0", True),
        ("for i in range(1, 300): p[i, 1:] -= 0.5 * p[i - 1, :-1]", False),
    ],
)
def test_a_loop_over_rows_runs_inside_the_threads_where_it_can(matches_numpy, line, is_inside):
    report = matches_numpy(f"for _ in range(2):\n    {line}\n    p += 1", p=rng.random((300, 5)))
    assert ("for (long long" in report.source()) == is_inside
