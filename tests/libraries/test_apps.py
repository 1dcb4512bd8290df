"""Each app against something independent of it, and compiled against NumPy."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy import cos, exp, pi, sin
from support.oracle import ROOT, prepare

import stencil_nb
from stencil_nb import apps, fd
from stencil_nb.runtime.session.report import record_of
from stencil_nb.runtime.snapshots.private_copy import PrivateCopy

slow = pytest.mark.slow

# Ghia, Ghia and Shin (1982), Re 100: heights on the vertical centre line, and the horizontal velocity there.
GHIA_Y = [0.0547, 0.1719, 0.2813, 0.4531, 0.5, 0.6172, 0.7344, 0.8516, 0.9531]
GHIA_U = [-0.03717, -0.10150, -0.15662, -0.21090, -0.20581, -0.13641, 0.00332, 0.23151, 0.68717]
# Botella and Peyret (1998), Re 100: the least u, and the greatest and least v, on the centre lines.
BOTELLA_PEYRET = [-0.2140424, 0.1795728, -0.2538030]


def noise(*coordinates):
    return np.random.default_rng(0).random(np.broadcast(*coordinates).shape)


def run_until(app, time, run=None):
    steps = int(np.ceil(time / app.dt))
    app.dt = time / steps
    (run or type(app).run)(app, steps)
    assert app.time == pytest.approx(time)


def assert_second_order(errors, finest):
    """The errors are of grids that are each twice as fine as the last."""
    print("errors", errors)
    np.testing.assert_allclose(-np.diff(np.log2(errors), axis=0), 2, atol=0.15)
    assert np.max(errors[-1]) < finest


def test_heat_converges_to_a_decaying_mode():
    """The capacity varies along x, so that this mode decays at the rate 20 with a conductivity of 2."""
    k = pi / np.log(2)

    def mode(x, y, z):
        return np.sqrt(1 + x) * sin(k * np.log(1 + x)) * sin(pi * y / 2) * sin(pi * z / 1.5)

    def capacity(x, y, z):
        return 2 * ((k**2 + 0.25) / (1 + x) ** 2 + (pi / 2) ** 2 + (pi / 1.5) ** 2) / 20

    errors = []
    for n in (8, 16, 32):
        grid = fd.Grid((n, n + n // 2, n), (1, 2, 1.5))
        heat = apps.Heat(grid, lambda x, y, z: y + mode(x, y, z), conductivity=2, capacity=capacity)
        run_until(heat, 0.05)
        exact = grid.field("vertex", lambda x, y, z: y + exp(-20 * 0.05) * mode(x, y, z))
        errors.append(np.abs(heat.T - exact).max())
    assert_second_order(errors, 1e-3)


def test_heat_keeps_a_boundary_that_is_set_later():
    grid = fd.Grid((4, 5, 6))
    heat = apps.Heat(grid, 0.0)
    heat.T[0] = 1
    twin = apps.Heat(grid, heat.T)
    for _ in range(3):
        heat.step()
        twin.step()
        assert np.all(heat.T[0] == 1)
        np.testing.assert_array_equal(heat.T, twin.T)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_sound_rings_at_a_standing_modes_frequency(rank):
    lengths = np.array([1, 1.5, 2])[:rank]
    k = pi * np.array([1, 2, 1])[:rank] / lengths
    exact, errors = np.sqrt(8 / 2) * np.linalg.norm(k), []
    for n in (16, 32):
        grid = fd.Grid((n,) * rank, lengths)
        mode = grid.field(
            "centre", lambda *x: np.prod(np.broadcast_arrays(*map(cos, map(np.multiply, k, x))), 0)
        )
        sound, amplitudes = apps.Acoustic(grid, mode, modulus=8, density=2), [1.0]
        while sound.time < 4 * pi / exact:
            sound.step()
            amplitudes.append(np.vdot(sound.P, mode) / np.vdot(mode, mode))
        # Samples of a cosine obey a[i - 1] + a[i + 1] = 2 cos(w dt) a[i].
        a = np.array(amplitudes)
        frequency = np.arccos((a[2:] + a[:-2]) @ a[1:-1] / (2 * a[1:-1] @ a[1:-1])) / sound.dt
        np.testing.assert_allclose(sound.P, cos(frequency * sound.time) * mode, atol=1e-9)
        errors.append(abs(frequency / exact - 1))
    assert_second_order(errors, 2e-3)


def flow_errors(cells, exact, time):
    """From a periodic solution `exact(t, x, y, z)`, which gives the three components and the pressure."""
    grid = fd.Grid(cells, 2 * pi)

    def fields(t, ghosts=0):
        places = enumerate(("x", "y", "z", "centre"))
        return [
            grid.field(at, exact(t, *grid.coordinates(at, ghosts=ghosts))[k], ghosts=ghosts)
            for k, at in places
        ]

    flow = apps.NavierStokes(grid, 0.2, velocity=fields(0, 1)[:3], periodic="xyz", tolerance=1e-7)
    flow.dt = 0.25 * min(grid.spacing) ** 2
    run_until(flow, time)
    *V, P = fields(time)
    velocity = max(
        np.abs(fd.inn(got) - want).max() for got, want in zip((flow.Vx, flow.Vy, flow.Vz), V, strict=True)
    )
    return velocity, np.ptp(fd.inn(flow.P) - P) / 2


@pytest.mark.parametrize(("i", "j"), [(0, 2), pytest.param(0, 1, marks=slow), pytest.param(1, 2, marks=slow)])
def test_a_taylor_green_vortex_decays(i, j):
    def exact(t, *x):
        decay, V = exp(-2 * 0.2 * t), [0, 0, 0]
        V[i], V[j] = decay * sin(x[i]) * cos(x[j]), -decay * cos(x[i]) * sin(x[j])
        return *V, decay**2 * (cos(2 * x[i]) + cos(2 * x[j])) / 4

    errors = [flow_errors([n if k in (i, j) else 1 for k in range(3)], exact, 1.0) for n in (16, 32)]
    assert_second_order(errors, 5e-3)


@slow
def test_a_drifting_beltrami_flow_decays():
    """All three components vary, and the drift makes advection more than a gradient."""
    drift = (0.5, -0.3, 0.2)

    def exact(t, *position):
        x, y, z = (p - speed * t for p, speed in zip(position, drift, strict=True))
        V = [exp(-0.2 * t) * (sin(a) + cos(b)) / 2 for a, b in ((z, y), (x, z), (y, x))]
        return *(v + speed for v, speed in zip(V, drift, strict=True)), -sum(v**2 for v in V) / 2

    assert_second_order([flow_errors((n, n, n), exact, 0.5) for n in (16, 32)], 5e-3)


@pytest.mark.parametrize("periodic", ["", "x", "yz"])
@pytest.mark.parametrize("tolerance", [1e-3, 1e-10])
def test_a_step_leaves_no_more_divergence_than_the_tolerance(periodic, tolerance):
    grid = fd.Grid((6, 7, 8), (1, 2, 3))
    flow = apps.NavierStokes(
        grid, 0.1, velocity=[noise] * 3, periodic=periodic, tolerance=tolerance, check_every=1
    )
    for _ in range(3):
        flow.run(1)
        V = [fd.inn(component) for component in (flow.Vx, flow.Vy, flow.Vz)]
        divergence = np.abs(sum(np.diff(V[k], axis=k) / grid.spacing[k] for k in range(3))).max()
        assert tolerance / 100 < divergence <= tolerance + 1e-14
        assert flow.error == pytest.approx(divergence, abs=1e-14)
        for k, name in enumerate("xyz"):
            first, last = V[k].take(0, k), V[k].take(-1, k)
            assert np.array_equal(first, last)
            assert first.any() == (name in periodic)


def cavity_centre_lines(n):
    grid = fd.Grid((n, n, 2), (1, 1, 0.25))
    flow = apps.NavierStokes(grid, 0.01, lid=1, periodic="z")
    run_until(flow, 20.0, stencil_nb.stencil(target="numba", strict=True)(apps.NavierStokes.run))
    assert not flow.Vz.any()
    return grid.coordinates()[1].ravel(), fd.inn(flow.Vx)[n // 2, :, 0], fd.inn(flow.Vy)[:, n // 2, 0]


def test_the_cavity_matches_ghias_table():
    y, u, _ = cavity_centre_lines(32)
    error = np.abs(np.interp(GHIA_Y, y, u) - GHIA_U).max()
    print("error", error)
    assert error < 0.01


@slow
def test_the_cavity_converges_to_botella_and_peyrets_extrema():
    def peak(line):
        low, middle, high = line[line.argmax() - 1 :][:3]
        return middle - (high - low) ** 2 / (8 * (high - 2 * middle + low))

    lines = [cavity_centre_lines(n) for n in (32, 64)]
    errors = np.abs([np.array([-peak(-u), peak(v), -peak(-v)]) - BOTELLA_PEYRET for _, u, v in lines])
    assert_second_order(errors.max(axis=1), 2e-3)


def stokes_errors(rank, n):
    """The force that a chosen flow needs is found by differencing its formulas over a tiny distance."""
    amplitudes = {2: (1, -2), 3: (1, 2, -2)}[rank]
    grid = fd.Grid((n,) * rank, (1, 2, 1)[:rank])
    k = pi / np.array(grid.lengths)

    def waves(x, sine=None):
        return np.prod(
            np.broadcast_arrays(*((sin if j == sine else cos)(k[j] * x[j]) for j in range(rank))), 0
        )

    def slope(f, j):
        shift = 1e-4 * np.eye(rank)[j]
        return lambda *x: (f(*map(np.add, x, shift)) - f(*map(np.subtract, x, shift))) / 2e-4

    def viscosity(*x):
        return exp(1.5 * waves(x))

    def pressure(*x):
        return 10 * waves(x)

    def stress(i, j):
        return lambda *x: viscosity(*x) * (slope(V[i], j)(*x) + slope(V[j], i)(*x)) - (i == j) * pressure(*x)

    V = [lambda *x, i=i: amplitudes[i] * waves(x, i) for i in range(rank)]
    force = [lambda *x, i=i: -sum(slope(stress(i, j), j)(*x) for j in range(rank)) for i in range(rank)]
    flow = apps.Stokes(grid, force, viscosity=viscosity)
    flow.solve(1e-7, check_every=10)
    velocity = max(np.abs(flow.V[i] - grid.field("xyz"[i], V[i])).max() for i in range(rank))
    return velocity, np.std(flow.P - grid.field("centre", pressure)), flow.iterations


@pytest.mark.parametrize(("rank", "sides"), [(2, (16, 32, 64)), pytest.param(3, (16, 32), marks=slow)])
def test_stokes_converges_to_a_manufactured_solution(rank, sides):
    results = np.array([stokes_errors(rank, n) for n in sides])
    print("iterations", results[:, 2])
    assert_second_order(results[:, :2], 0.02)
    assert np.all(results[1:, 2] < 2.3 * results[:-1, 2]), "iterations should grow as the side does"


def convergence_rate(cells, method, steps):
    """With no source the solution is zero, so `u` is the error."""
    problem = apps.Poisson(fd.Grid(cells), method=method)
    fd.inn(problem.u)[...] = noise(fd.inn(problem.u))
    for _ in range(steps):
        before = np.linalg.norm(problem.u)
        problem.step()
    return np.linalg.norm(problem.u) / before


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("method", "power"), [("jacobi", 1), ("red-black", 2)])
def test_relaxation_converges_at_the_textbook_rate(rank, method, power):
    assert convergence_rate((12,) * rank, method, 300) == pytest.approx(cos(pi / 12) ** power, abs=1e-9)


@pytest.mark.parametrize(
    ("rank", "sides", "most"),
    [(2, (16, 32, 64, 128, 256, 40), 0.125), pytest.param(3, (16, 32, 64), 0.24, marks=slow)],
)
def test_the_v_cycles_rate_does_not_depend_on_the_grid(rank, sides, most):
    rates = [convergence_rate((n,) * rank, "multigrid", 20) for n in sides]
    print("rates", rates)
    assert most - 0.03 < min(rates) <= max(rates) < most


@pytest.mark.parametrize("method", ["jacobi", "red-black", "multigrid"])
@pytest.mark.parametrize("cells", [(8,), (8, 12), (7, 8), (8, 8, 4)])
def test_poisson_finds_a_cubic_exactly(cells, method):
    grid = fd.Grid(cells, (1, 2, 0.5)[: len(cells)])
    exact = grid.field("vertex", lambda *x: sum(c**3 for c in x))
    problem = apps.Poisson(grid, lambda *x: -6 * sum(x), initial=exact, method=method)
    fd.inn(problem.u)[...] = 0
    problem.solve(1e-10)
    np.testing.assert_allclose(problem.u, exact, rtol=0, atol=1e-10)


SETUP = """
from stencil_nb import apps, fd
noise = lambda *x: np.random.default_rng(0).random(np.broadcast(*x).shape)
box, plane, single = fd.Grid((17, 18, 19)), fd.Grid((17, 18)), fd.Grid((17, 18), dtype=np.float32)
"""
CASES = [
    ("Heat(box, noise)", "app.run(3)"),
    ("Acoustic(plane, noise)", "app.run(3)"),
    ("NavierStokes(fd.Grid((32, 32, 2), (1, 1, 0.25)), 0.01, lid=1, periodic='z')", "app.run(3)"),
]
SLOW_CASES = [
    ("Stokes(plane, (noise, 0))", "app.solve(1e-3)"),
    ("Poisson(plane, noise, method='red-black')", "app.solve(0.1, check_every=10)"),
    ("Acoustic(box, noise)", "for _ in range(3): app.step()"),
    ("Acoustic(single, noise)", "app.run(3)"),
    ("NavierStokes(box, 0.1, velocity=[noise] * 3, lid=1)", "app.run(2)"),
    ("NavierStokes(box, 0.01, velocity=[noise] * 3, periodic='xyz')", "for _ in range(2): app.step()"),
    ("Stokes(box, (0, 0, noise), viscosity=lambda *x: 1 + noise(*x))", "app.solve(1e-2)"),
    ("Stokes(single, (noise, 0))", "for _ in range(2): app.solve(1e-2)"),
    ("Poisson(box, noise, method='jacobi')", "app.solve(0.1, check_every=10)"),
    ("Poisson(fd.Grid((12, 12)), noise)", "app.solve(1e-3)"),
    ("Poisson(fd.Grid((8, 8, 8)), noise)", "app.solve(1e-3)"),
]


@pytest.mark.parametrize(("app", "cell"), [*CASES, *(pytest.param(*case, marks=slow) for case in SLOW_CASES)])
@pytest.mark.sampled(2)
def test_the_whole_loop_compiles(target, matches_numpy, app, cell):
    report = matches_numpy(cell, f"{SETUP}app = apps.{app}")
    assert len(record_of(report).listers) == 1, "the loop was compiled in pieces"


@pytest.mark.parametrize("target", ["numba"])
def test_the_v_cycle_is_captured_whole(on_reference, matches_numpy):
    report = matches_numpy("app.solve(1e-3)", f"{SETUP}app = apps.Poisson(fd.Grid((8, 8)), noise)")
    assert len(record_of(report).listers) == 1


def test_the_panels_copy_of_an_app_is_its_own():
    namespace, cell = (
        prepare(f"{SETUP}app, twin = apps.Heat(box, noise), apps.Heat(box, noise)"),
        "app.run(3)",
    )
    app, twin, state = namespace["app"], namespace["twin"], PrivateCopy(compile(cell, "", "exec"), namespace)
    assert stencil_nb.run(cell, state.namespace, "numba", strict=True).kernels
    assert np.array_equal(app.T, twin.T)
    state.write_back()
    twin.run(3)
    assert np.array_equal(app.T, twin.T)


def test_an_installed_copy_loads_lazily_and_compiles(tmp_path):
    installed = tmp_path / "site-packages"
    shutil.copytree(ROOT / "stencil_nb", installed / "stencil_nb")
    script = """
import sys, numpy as np, stencil_nb
assert "site-packages" in stencil_nb.__file__ and "stencil_nb.fd" not in sys.modules
assert "fd" in dir(stencil_nb)
u = np.zeros(20)
cell = "for _ in range(5): stencil_nb.fd.inn(u)[...] += 1"
assert stencil_nb.run(cell, globals(), "numba", strict=True).kernels and u.sum() == 90
heat = stencil_nb.apps.Heat(stencil_nb.fd.Grid((17, 18, 19)), 1.0)
report = stencil_nb.run("heat.run(3)", globals(), "numba", strict=True)
assert (len(report.kernels), report.steps) == (1, 3)
assert not hasattr(stencil_nb, "no_such_library")
"""
    environment = os.environ | {"PYTHONPATH": str(installed)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("apps.Heat((8, 8, 8), 0)", TypeError, "expected a grid"),
        ("apps.Heat(plane, 0)", ValueError, "must be 3-D, not 2-D"),
        ("apps.Heat(box, 0, capacity=lambda x, y, z: x)", ValueError, "capacity must be positive"),
        ("apps.Acoustic(plane, 0, density=np.nan)", ValueError, "density must be positive and finite"),
        ("apps.Acoustic(fd.Grid((4,), dtype=complex), 0)", ValueError, "must be real"),
        ("apps.Acoustic(plane, 0, density=lambda x, y: 1 + x)", TypeError, "density must be one number"),
        ("apps.Heat(box, 0, conductivity=box.field('vertex', 1))", TypeError, "must be one number"),
        ("apps.NavierStokes(box, 0)", ValueError, "viscosity must be positive"),
        ("apps.NavierStokes(box, 1, periodic='w')", ValueError, "periodic names axes"),
        ("apps.NavierStokes(box, 1, lid=1, periodic='y')", ValueError, "y cannot be periodic"),
        ("apps.NavierStokes(box, 1, velocity=(0, 0))", ValueError, "tuple of 3 components"),
        ("apps.NavierStokes(box, 1, lid=1, max_iterations=20).run(9)", RuntimeError, "Raise max_iterations"),
        ("apps.Stokes(plane, (np.nan, 0)).solve()", RuntimeError, "not finite"),
        ("apps.Stokes(plane, (0, 1)).solve(check_every=0)", ValueError, "must be positive integers"),
        ("apps.Poisson(fd.Grid((1, 8)))", ValueError, "needs 2 cells"),
        ("apps.Poisson(plane, method='sor')", ValueError, "method must be one of"),
        (
            "apps.Poisson(plane, 1, method='jacobi').solve(max_iterations=3)",
            RuntimeError,
            "over the tolerance",
        ),
    ],
)
def test_bad_input_and_failure_to_converge_are_named(code, error, message):
    with pytest.raises(error, match=message):
        exec(SETUP + code, {"np": np})


@pytest.mark.parametrize("compiled_by", ["numpy", pytest.param("numba", marks=slow)])
def test_the_page_runs(compiled_by):
    page, namespace = (ROOT / "docs/apps.md").read_text(encoding="utf-8"), {}
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for block in blocks:
        cell = block.removeprefix("%%stencil\n")
        target = "numpy" if cell == block else compiled_by
        stencil_nb.run(cell, namespace, target, strict=target != "numpy")
    assert all(f"apps.{name}(" in "".join(blocks) for name in apps.__all__)
