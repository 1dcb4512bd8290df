"""`compare` and the panel's private copy: NumPy's answer, with the user's objects left alone."""

import csv
import importlib
import io
import random
import threading
import time

import numpy as np
import pytest
from support.oracle import ROOT, assert_same_value, prepare, read_case, variables

import stencil_nb
from stencil_nb.runtime.background.player import Player
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.snapshots.private_copy import CannotIsolate, PrivateCopy

FILES = [
    "stencil_nb/bench/workloads/red_black.py",
    "stencil_nb/bench/workloads/navier_stokes3d.py",
    "tests/cases/traps/two_names_one_buffer.py",
    "tests/cases/traps/helper_reads_rebound_global.py",
    "tests/cases/programs/predator_prey_class.py",
]
TANGLED = """
import collections, dataclasses, functools, random, types
from numpy.random import rand
np.random.seed(1); random.seed(2)
base = np.arange(24.0).reshape(4, 6)
rng, log, counts = np.random.default_rng(3), collections.deque(), collections.defaultdict(int)
draw, note = rng.random, log.append
Pair = collections.namedtuple("Pair", "left right")
pair = Pair(base[:, :-1].T, base[::-1, 1:])

def counter():
    total = np.zeros(2)
    calls = 0
    def bump(amount, into=base[0]):
        nonlocal calls
        calls += 1
        total[:] += calls * amount
        into += total[0]
    return bump

class Base:
    shared = np.zeros(3)
    __slots__ = ("u",)
    def step(self): self.u *= gain

@dataclasses.dataclass
class Model(Base):
    rate: float = 0.5
    def step(self):
        global gain
        super().step()
        gain += self.doubled
        type(self).shared += 1
        self.last = base[1:3]
    doubled = property(lambda self: 2 * self.rate)

gain, model, bump = 0.5, Model(), functools.partial(counter(), 2)
model.u = base[2]
advance = model.step
masked = np.ma.array(base[3], mask=np.arange(6) == 2, hard_mask=True)
grid = types.SimpleNamespace(ndim=1, t=0)
ragged = np.array([np.zeros(1), np.zeros(2)], object)
"""
TANGLED_CELL = """
for n in range(3):
    advance(); bump()
    pair.left[0] += draw() + rand() + np.random.rand() + random.random()
    masked[n] = np.ma.masked; grid.t += masked.sum(); ragged[1] += 1
    note(n); counts[n % 2] += 1
    edge, twin = pair.right[0], Model(0.25)
del draw
np.random.seed(5); grid.t += rand()
def later(): return base
"""


def case(name):
    if name == "tangled":
        return TANGLED_CELL, lambda: prepare(TANGLED)
    setup, cell, _ = read_case(ROOT / name)
    return cell, lambda: prepare(setup, ROOT / name, size=(11, 2))


def seen(namespace):
    found = variables(namespace) | variables({"ragged": list(namespace.get("ragged", ()))})
    return {
        name: v.copy() if isinstance(v, np.ndarray) else v for name, v in found.items() if name != "ragged"
    }


def assert_same(want, got):
    assert got.keys() == want.keys()
    for name in want:
        assert_same_value(name, want[name], got[name], 0, layouts=False)


def after_numpy(cell, start):
    namespace = start()
    exec(cell, namespace)
    return namespace


@pytest.mark.parametrize("name", [*FILES, "tangled"])
@pytest.mark.sampled(3)
def test_compare_gives_numpys_answer_and_leaves_everything_alone(name):
    cell, start = case(name)
    expected = seen(after_numpy(cell, start))
    namespace = start()
    before, objects = seen(namespace), dict(namespace)
    comparison = stencil_nb.compare(cell, namespace, ["numba"])
    assert [(row.target, row.error, row.difference) for row in comparison.rows] == [
        ("numpy", "", 0),
        ("numba", "", 0),
    ]
    assert_same(before, seen(namespace))
    assert all(namespace[key] is value for key, value in objects.items())
    exec(cell, namespace)
    assert_same(expected, seen(namespace))


class Waiting:
    interval = 0.01

    def __init__(self):
        self.rested, self.steps, self.error = threading.Semaphore(0), [], None

    def on_progress(self, progress):
        self.steps.append((progress.report.steps, progress.report.target))

    def on_start(self):
        pass

    def on_stop(self, report, has_ended, error):
        self.report, self.has_ended, self.error = report, has_ended, error
        self.rested.release()

    def on_error(self, error):
        self.error = error

    def after(self, action):
        action()
        assert self.rested.acquire(timeout=60)
        assert self.error is None


@pytest.fixture
def start_player():
    players = []

    def start_player(cell, namespace):
        listener, state = Waiting(), PrivateCopy(compile(cell, "", "exec"), namespace)
        players.append(Player(cell, None, 0, state, Options("numba"), listener))
        listener.after(players[-1].start)
        return players[-1], listener

    yield start_player
    for player in players:
        player.close()
    assert "stencil_nb panel" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("name", [*FILES, "tangled"])
def test_the_player_gives_numpys_answer_only_when_asked_to_write_back(name, start_player):
    cell, start = case(name)
    expected, namespace = after_numpy(cell, start), start()
    before, former, drawn = (
        seen(namespace),
        variables(namespace),
        (np.random.get_state()[2], random.getstate()),
    )
    player, listener = start_player(cell, namespace)
    for action in (player.step, player.reset, player.play):
        listener.after(action)
    assert listener.has_ended
    assert_same(before, seen(namespace))
    assert drawn == (np.random.get_state()[2], random.getstate())
    player.state.write_back()
    assert_same(seen(expected), seen(namespace))
    want, got = variables(expected), variables(namespace)
    arrays = [key for key in want if isinstance(want[key], np.ndarray)]
    for one in arrays:
        assert [np.shares_memory(got[one], got[k]) for k in arrays] == [
            np.shares_memory(want[one], want[k]) for k in arrays
        ]
    if name == "tangled":
        assert namespace["later"]() is former["base"] and type(namespace["twin"]) is namespace["Model"]


@pytest.mark.parametrize("in_a_function", [False, True])
def test_the_target_and_a_coefficient_change_between_two_steps(start_player, in_a_function):
    pytest.importorskip("jax")
    loop = "for n in range(10**9):\n    flux = rate * np.ones(5)\n    u += flux\n"
    cell = (
        "def go(u, rate):\n    " + loop.replace("\n", "\n    ") + "\ngo(u, rate)" if in_a_function else loop
    )
    player, listener = start_player(cell, prepare("u, rate = np.zeros(5), 1.0"))
    u = player.state.namespace["u"]
    for count, target in enumerate(["numba", "jax:cpu", "numpy", "cupy:emulated", "numba"], 1):
        player.options = Options(target)
        listener.after(player.step)
        assert (listener.steps[-1], u[0]) == ((count, target), count)
        assert bool(listener.report.kernels) == (target != "numpy")
    compiling = listener.report.compile_seconds
    player.between_steps(lambda progress: progress.assign("rate", 100.0))
    listener.after(player.step)
    assert (u[0], listener.report.compile_seconds) == (105, compiling)


def test_closing_stops_an_endless_inner_loop(start_player):
    namespace = prepare("u = np.zeros(5)")
    player, _ = start_player("for n in range(5):\n    while u[0] >= 0:\n        u += 1", namespace)
    player.play()
    deadline = time.monotonic() + 60
    while not player.state.namespace["u"][0]:
        assert time.monotonic() < deadline, "the loop did not start"
        time.sleep(0.01)
    player.close()
    assert "stencil_nb panel" not in [thread.name for thread in threading.enumerate()]


def test_a_private_copy_rebuilds_functions_wherever_they_are_held():
    setup = """
import collections, dataclasses, types
u = np.zeros(2)
def bump():
    u[:] += 1
@dataclasses.dataclass(slots=True)
class Slotted:
    act: object
class Stateful(list):
    def __getstate__(self): return [self.act]
    def __setstate__(self, state): (self.act,) = state
stateful = Stateful([bump]); stateful.act = bump
ring = ([bump],); ring[0].append(ring)
held = {bump}, collections.deque([bump]), {bump: bump}, types.SimpleNamespace(act=bump), Slotted(bump)
"""
    cell = """
for act in (*held[0], *held[1], *held[2], *held[2].values(), held[3].act, held[4].act): act()
stateful.act(), stateful[0](), ring[0][1][0][0]()
"""
    namespace, code = prepare(setup), compile(cell, "<cell>", "exec")
    private = PrivateCopy(code, namespace).namespace
    exec(code, private)
    assert (namespace["u"][0], private["u"][0]) == (0, 9) and private["ring"][0][1] is private["ring"]


def test_write_back_leaves_what_the_run_did_not_change(start_player):
    namespace = prepare(
        "u, k, rate = np.zeros(3), np.array([1, 1, np.nan]), 1.0\nrng = np.random.default_rng(0)"
    )
    player, listener = start_player("for n in range(2): u += rate * k[0]\nrng", namespace)
    listener.after(player.play)
    namespace["k"][0], namespace["rate"] = 7, 9.0
    drawn = namespace["rng"].random()
    player.state.write_back()
    assert namespace["rng"].random() != drawn
    assert (namespace["u"].tolist(), namespace["k"][0], namespace["rate"], namespace["n"]) == (
        [2, 2, 2],
        7,
        9,
        1,
    )


def test_what_cannot_be_copied_or_put_back_is_refused_by_name():
    namespace = prepare("import types\nsim = types.SimpleNamespace(times=iter(range(9)))")
    with pytest.raises(CannotIsolate, match=r"cannot copy sim\.times"):
        PrivateCopy(compile("next(sim.times)", "", "exec"), namespace)
    with pytest.raises(ValueError, match=r"sim\.times is an iterator"):
        stencil_nb.compare("next(sim.times)", namespace)


def test_compare_prints_once_counts_its_runs_and_lists_a_failing_target(capsys):
    namespace = prepare("u = np.linspace(0, 1, 2000)")
    cell = "for n in range(30):\n    u[1:] += 0.1 * np.sin(u[:-1])\nprint('<done>')"
    comparison = stencil_nb.compare(cell, namespace, ["numba", "jax:tpu"])
    assert capsys.readouterr().out == "<done>\n"
    _, numba, missing = comparison.rows
    assert comparison.runs == 3 and "ran 3 times" in repr(comparison)
    assert numba.compile_seconds > 0 and numba.throughput > 0 and numba.difference < 1e-12
    assert "not available" in missing.error and "not available" in comparison._repr_html_()
    rows = list(csv.DictReader(io.StringIO(comparison.to_csv())))
    assert float(rows[1]["speedup"]) == numba.speedup and rows[2]["error"] == missing.error


def test_a_sweep():
    namespace = prepare("")
    cell, setup = "for _ in range(3): u[1:] += u[:-1]", "u = np.ones(n)"
    comparison = stencil_nb.compare(cell, namespace, ["numba"], sweep={"n": [50, 500]}, setup=setup)
    assert [(row.size, row.target) for row in comparison.rows] == [
        (n, t) for n in (50, 500) for t in ("numpy", "numba")
    ]
    assert "The variables are as they were before." in repr(comparison)
    assert not {"n", "u"} & namespace.keys()
    for text, reason in (("n = 5", "sets n itself"), ("u = np.ones(9)", "does not read n")):
        with pytest.raises(ValueError, match=reason):
            stencil_nb.compare(cell, namespace, sweep={"n": [5]}, setup=text)


def test_an_error_of_the_cells_own_is_raised_and_undone():
    namespace = prepare("u = np.zeros(3)")
    with pytest.raises(IndexError):
        stencil_nb.compare("u += 1\nu[5]", namespace)
    assert not namespace["u"].any()


def test_a_module_that_the_cell_imports_and_a_cached_helper_are_copied(start_player, tmp_path, monkeypatch):
    text = "import functools, numpy\nfield = numpy.zeros(2)\nwork = functools.cache(lambda: numpy.zeros(2))\n"
    (tmp_path / "users_model.py").write_text(text + "def advance():\n    field[:] += 1\n    work()[:] += 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    model, cell = (
        importlib.import_module("users_model"),
        "from users_model import advance\nfor n in range(3): advance()",
    )
    player, listener = start_player(cell, prepare(""))
    for action in (player.play, player.reset, player.play):
        listener.after(action)
    assert (model.field[0], model.work()[0]) == (0, 0)
    player.state.write_back()
    stencil_nb.compare(cell, {}, ["numba"])
    assert model.field[0] == 3
