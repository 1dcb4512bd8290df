"""Random numbers that are drawn ahead of a compiled loop. A later draw shows the generator's state."""

import numpy as np
import pytest
from support.oracle import assert_matches, prepare

from stencil_nb.compile.capture.effects import tapes as captured
from stencil_nb.runtime.launch.draws import Draws

SETUP = """
from numpy.random import randn
u, rng, old = np.zeros((3, 5)), np.random.default_rng(1), np.random.RandomState(2)
np.random.seed(3)
"""
AFTER = "\nafter = rng.random(), rng.integers(9, size=3), old.randn(), np.random.randn(2)"
MODERN = [
    "random(u.shape)",
    "random(5, np.float32)",
    "random(dtype=np.float32)",
    "standard_normal(size=[3, 1])",
    "standard_exponential(())",
    "normal(0.5, 2, u.shape)",
    "normal(0, 0.1 * (n + 1), 5)",
    "normal(scale=1 + abs(u[0, 0]) / 1e9)",
    "normal(u.T.astype(np.float32), 0.3).T",
    "normal(n, 1 + abs(u[0]), (3, 5))",
    "normal(1, 0 * abs(u))",
    "uniform(-1, 1)",
    "integers(7, size=5)",
    "integers(2, 9, 5, np.int8, endpoint=True)",
    "integers(2, dtype=bool)",
    "poisson(30, 5)",
    "binomial(40, 0.3)",
    "choice([-1, 1], 5, p=[0.2, 0.8])",
    "choice(4)",
    *(
        f"{name}(size=5)"
        for name in ["laplace", "logistic", "gumbel", "exponential", "rayleigh", "lognormal"]
    ),
    *(f"{name}(0.5, size=5)" for name in ["geometric", "gamma", "standard_t", "chisquare"]),
    *(f"{name}(0.5, 2, 5)" for name in ["beta", "vonmises"]),
]
LEGACY = [
    "rand(3, 5)",
    "randn(5)",
    "randn()",
    "random()",
    "normal(1, 2, 5)",
    "randint(0, 7)",
    "randint(3, size=5)",
]
DRAWS = [*(f"rng.{d}" for d in MODERN), *(f"np.random.{d}" for d in LEGACY), "old.randn(5)", "randn(3, 1)"]


@pytest.fixture(autouse=True)
def short_tapes(monkeypatch, fresh_sites):
    monkeypatch.setattr(captured, "_MOST_ROWS", 8)


@pytest.mark.parametrize("draw", DRAWS)
def test_each_kind_of_draw_with_an_early_exit(on_reference, draw):
    cell = f"for n in range(50):\n    last = {draw}\n    u += last\n    if n == 20: break{AFTER}"
    assert not assert_matches(cell, lambda: prepare(SETUP)).split_loops


@pytest.mark.parametrize(
    "step",
    [
        "u += rng.normal(size=u.shape) * rng.random() + old.rand(5) + np.random.randn(3, 1)",
        "u += 0.1\n    if u[0, 0] > 1: u -= rng.random(u.shape)",
        "for k in range(3): u[k] += rng.random() * rng.integers(5, size=5)",
        "u += rng.random(5)\n    if u.max() > 9: break\n    u += old.rand()",
    ],
)
def test_several_draws_and_branches(matches_numpy, step):
    assert not matches_numpy(f"for n in range(30):\n    {step}{AFTER}", SETUP).split_loops


def test_on_a_device(device_target):
    cell = f"while u.max() < 20:\n    u += rng.random(u.shape){AFTER}"
    assert not assert_matches(cell, lambda: prepare(SETUP), target=device_target).split_loops


@pytest.mark.parametrize(
    ("step", "raises"),
    [
        ("if n % 7 == 0: u += rng.normal(size=5)", None),
        ("u += rng.poisson(u)", None),
        ("u += rng.normal(u, 1, 5)", "ValueError"),
        ("u += rng.choice(9, 5, replace=False)", None),
        ("u += twin.random(5)", None),
        ("if n == 9: np.random.seed(n)\n    u += np.random.rand()", None),
        ("u *= 1e30", None),
        ("u[int(u[0, 0]), 0] += 1", "IndexError"),
        ("u += old.normal(0, 9 - n)", "ValueError"),
        ("u += old.normal(0, -1.0)", "ValueError"),
    ],
)
def test_iterations_that_python_runs_find_the_stream_in_its_place(matches_numpy, step, raises):
    body = f"for n in range(30):\n    u += rng.random(u.shape)\n    {step}".replace("\n", "\n    ")
    cell = f"try:\n    {body}\nfinally:\n    {AFTER.strip()}"
    matches_numpy(cell, SETUP + "twin = np.random.Generator(rng.bit_generator)", raises=raises, strict=False)


def test_strict_allows_a_start_from_constants_and_draws(matches_numpy):
    matches_numpy("u, v = np.ones((3, 5)), 0.2 * np.random.default_rng(0).random((3, 5))")


def test_what_another_thread_has_drawn_is_not_drawn_again(matches_numpy, monkeypatch):
    take_back, theirs = Draws.take_back, []

    def after_another_draw(self, used):
        theirs.append(self._generator.random())
        take_back(self, used)
        theirs.extend(self._generator.random(200))

    monkeypatch.setattr(Draws, "take_back", after_another_draw)
    matches_numpy("while u.max() < 1: u += rng.random(u.shape)", SETUP, target="numba")
    assert len(np.unique(theirs)) == len(theirs) > 200
