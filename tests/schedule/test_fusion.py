"""What fuses, what must not, how little is stored, and that the machine code is vectorised."""

import platform
import re
import tracemalloc

import numpy as np
import pytest
from support.cases import run_workload
from support.oracle import ROOT, prepare, read_case, run

from stencil_nb.compile.backends.numba.run import scratch

FIELD = np.random.default_rng(0).random((40, 30))


@pytest.fixture
def target():
    return "numba"


@pytest.mark.parametrize(
    "name",
    ["heat3d", "heat3d_fluxes", "jacobi2d", "acoustic3d", "red_black", "flame", "wave_loops", "gray_scott"],
)
def test_a_step_is_one_kernel(name):
    assert len(run_workload(name, (21, 2), strict=True).kernels) == 1


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        ("v[:] = u[::-1]", "u is read and written at planes that are not a short, fixed distance apart"),
        (
            "v[:] = np.roll(u, 15, 0) - u",
            "u is read and written at planes that are not a short, fixed distance apart",
        ),
        ("v += u.max()", "the reduction on line 3 has to finish first"),
        ("v += u[5, 5]", "an element of u is read between"),
    ],
)
def test_a_refusal_to_fuse_has_its_reason(matches_numpy, second, reason):
    report = matches_numpy(f"for _ in range(2):\n    u += 1\n    {second}", u=FIELD, v=FIELD.copy())
    assert [kernel.reason for kernel in report.kernels] == ["", reason]


@pytest.mark.parametrize(
    ("step", "kernels"),
    [
        ("x += 0.5 * y; y -= x; s = x @ y; t = y.max()", 1),
        ("x[1:] += y[:-1]; s = x.sum()", 2),
        ("x += y; s = x[1:] @ x[:-1]", 2),
        ("x += y; s = x @ np.roll(x, 1)", 2),
        ("s = x.sum(); y += 1", 2),
    ],
)
def test_a_dot_product_joins_the_updates_that_are_in_step_with_it(eager_threads, step, kernels):
    cell, sums = f"for _ in range(2): {step}", []
    for threads, schedule in [(1, "fuse=off"), (1, "chunk=256"), (2, "chunk=100"), (3, "chunk=512")]:
        namespace = prepare("x, y = np.random.default_rng(0).random((2, 3001)); x, y = x.copy(), y.copy()")
        report = run(cell, namespace, threads=threads, schedule=schedule, strict=True)
        sums.append(namespace["s"])
    assert len(set(sums)) == 1
    assert len(report.kernels) == kernels


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("v[:] = mirrored(np.sqrt(u) / u / u)", "a temporary"),
        ("u[1:] = u[1:] + u[:-1]; v[:] = u[::-1]", "u"),
    ],
)
@pytest.mark.parametrize("spare", ["on", "off"])
def test_a_reason_has_no_name_of_the_compilers(matches_numpy, body, name, spare):
    setup = "def mirrored(a): return a + a[::-1]"
    report = matches_numpy(
        f"for _ in range(2): {body}", setup, schedule=f"spare={spare}", u=FIELD, v=FIELD.copy()
    )
    said = " ".join(kernel.reason + kernel.schedule for kernel in report.kernels)
    assert set(re.findall(r"(a temporary|\w+) is read and written", said)) == {name}


def test_a_dear_temporary_is_not_recomputed(matches_numpy):
    cell = "def step():\n    e = np.exp(u)\n    v[1:] = e[1:] - e[:-1]\nfor _ in range(2): step()"
    listing = matches_numpy(cell, u=FIELD, v=FIELD.copy(), rtol=1e-15).source("ir")
    assert re.sub("#.*", "", listing).count("exp") == 1


def test_an_update_in_place_needs_a_few_planes():
    path = ROOT / "stencil_nb/bench/workloads/heat3d_fluxes.py"
    setup, cell, _ = read_case(path)
    namespace = prepare(setup, path, size=(256, 40))
    run(cell, namespace, threads=2)
    scratch._kept.clear()
    tracemalloc.start()
    run(cell, namespace, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.15 * (namespace["T"].nbytes + namespace["Ci"].nbytes)


@pytest.mark.parametrize("threads", [2, 3, 16])
@pytest.mark.parametrize("shape", [(600,), (467, 9), (5, 90)])
def test_skews_and_split_tiles_on_many_threads(matches_numpy, eager_threads, shape, threads):
    cell = """
        for _ in range(3):
            flux = np.sqrt(1 + u[1:] * u[:-1])
            u[1:-1] += 0.1 * (flux[1:] - flux[:-1]) / flux[1:]
            u[0], u[-1] = u[1], u[-2]
            u[3:] = 0.5 * (u[3:] + u[:-3])
            u[:-2] = 0.5 * (u[2:] + u[:-2])
        """
    u = np.random.default_rng(0).random(shape)
    report = matches_numpy(cell, threads=threads, schedule=f"depth=1,split={threads}x1", u=u)
    assert report.threads == threads


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the pattern is x86's")
@pytest.mark.parametrize(
    "name", ["heat3d", "heat3d_fluxes", "jacobi2d", "acoustic3d", "gray_scott", "cavity_small"]
)
@pytest.mark.sampled(3)
def test_inner_loops_hold_vector_instructions(name):
    report = run_workload(name, (21, 2), strict=True)
    sources = re.split(r"(?m)^def ", report.source())[1:]
    machine_code = re.split(r"(?m)^(?:kernel_\w+|drive):", report.source("asm"))[1:]
    pairs = zip(sources, machine_code, strict=True)
    stages = [code for source, code in pairs if re.search(r"in vectors\(.*\n(.*\n)*?.* \* ", source)]
    assert stages
    for code in stages:
        assert re.search(r"\bv?mulp[sd]\b", code)
