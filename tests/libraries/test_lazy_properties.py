"""Random graphs, with loops in loops, give NumPy's values however they are rolled."""

import itertools
import random

import numpy as np
import pytest
from support.generators.lazy_programs import assert_computes, put

from stencil_nb.lazy.computing import repeats, running

SIDE = 5
# Each takes three arrays, a scalar of the graph, and a number that counts the steps.
ARRAY_STEPS = [
    lambda a, b, c, s, n: a,
    lambda a, b, c, s, n: 0.5 * (a - b),
    lambda a, b, c, s, n: a * (n % 7 / 8) + 0.25 * b,
    lambda a, b, c, s, n: (a + s) / (2 + n),
    lambda a, b, c, s, n: np.where(a > b, c, -a),
    lambda a, b, c, s, n: np.maximum(a, b[0]) * 0.75,
    lambda a, b, c, s, n: a.T,
    lambda a, b, c, s, n: a[::-1],
    lambda a, b, c, s, n: a.T * 0.5 - b.T * 0.5,
    lambda a, b, c, s, n: a.ravel()[::-1].reshape(SIDE, SIDE),
    lambda a, b, c, s, n: np.roll(a, 1, 1),
    lambda a, b, c, s, n: np.broadcast_to(a[:, 1, None], a.shape),
    lambda a, b, c, s, n: np.concatenate([a[2:], b[:2]]),
    lambda a, b, c, s, n: np.pad(a[1:-1, 1:-1], 1, "edge"),
    lambda a, b, c, s, n: a - a.max(axis=0),
    lambda a, b, c, s, n: a[[4, 0, 0, 2, 1]],
    lambda a, b, c, s, n: a.astype(np.float32).astype(float),
    lambda a, b, c, s, n: 0.5 * a + np.full((SIDE, SIDE), n / 64),
    lambda a, b, c, s, n: put(a, (np.s_[1:], a[:-1])),
    lambda a, b, c, s, n: put(a, (..., a.T)),
    lambda a, b, c, s, n: put(a, (np.s_[::-1], a)),
    lambda a, b, c, s, n: put(a, (np.s_[1:-1], 0.5 * (b[2:] + a[:-2]))),
    lambda a, b, c, s, n: put(a, (0, a[-1]), (-1, a[0]), (np.s_[:, 0], 0.5 * a[1])),
    lambda a, b, c, s, n: put(a, (n % SIDE, b[n * n % SIDE])),
    lambda a, b, c, s, n: put(a, ((1, 2), s), (np.s_[3, :2], n / 16)),
    lambda a, b, c, s, n: put(a, (b > c, 0.125)),
]
SCALAR_STEPS = [
    lambda a, s, n: a.min(),
    lambda a, s, n: a[n % SIDE, 1],
    lambda a, s, n: 0.5 * (s + a[0, 0]),
]


def random_block(rng, depth):
    block = []
    for _ in range(rng.randint(1, 4)):
        choice = rng.random()
        if choice < (0.6, 0.25, 0.1, 0)[depth]:
            block.append(("loop", rng.randint(2, (12, 6, 3)[depth]), random_block(rng, depth + 1)))
        elif choice > 0.9:
            block.append(("keep", rng.randrange(4), rng.choice((1, 1, 3, 100))))
        elif choice > 0.86:
            block.append(("recall", rng.randrange(3), rng.choice((0, -1))))
        elif choice > 0.78:
            block.append(("scalar", rng.choice(SCALAR_STEPS), rng.randrange(3)))
        else:
            target = rng.randrange(3)
            first = target if rng.random() < 0.7 else rng.randrange(3)
            block.append(("array", rng.choice(ARRAY_STEPS), target, (first, *rng.choices(range(3), k=2))))
    return block


def random_program(seed):
    rng = random.Random(seed)
    blocks, returned, stacks = (
        random_block(rng, 0) + random_block(rng, 0),
        rng.randint(1, 4),
        rng.random() < 0.5,
    )

    def program(*arrays):
        values, kept, clock = [*arrays, arrays[0][0, 0]], [[], [], [], []], itertools.count()

        def run(block):
            for step in block:
                n = next(clock)
                match step:
                    case "loop", iterations, body:
                        for _ in range(iterations):
                            run(body)
                    case "keep", source, every if n % every == 0:
                        kept[source].append(values[source])
                    case "recall", source, end if kept[source]:
                        values[source] = 0.5 * (values[source] - kept[source].pop(end))
                    case "scalar", function, source:
                        values[3] = function(values[source], values[3], n)
                    case "array", function, target, sources:
                        values[target] = function(*(values[k] for k in sources), values[3], n)

        run(blocks)
        extra = [np.stack(each) for each in kept if each] if stacks else itertools.chain(*kept)
        return [*values[:returned], *extra]

    return program


def check(seeds, target):
    sources = []
    for seed in seeds:
        a, b, c = np.random.default_rng(seed).normal(size=(3, SIDE, SIDE))
        try:
            sources.append(assert_computes(random_program(seed), a, b, c.T if seed % 3 else c, target=target))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return sources


@pytest.fixture
def eager_rolling(monkeypatch):
    monkeypatch.setattr(repeats, "LEAST_SAVING", 2)
    monkeypatch.setattr(repeats, "LEAST_POINTWISE_SAVING", 2)


@pytest.fixture
def in_plain_python(monkeypatch):
    """The printed function is called as it is."""

    def plain(function, options):
        function.report = None
        return function

    monkeypatch.setattr(running, "compiled_function", plain)


def test_the_printed_code_is_right_in_numpy(eager_rolling, in_plain_python):
    sources = check(range(100), "numpy")
    assert sum("\n    for " in source for source in sources) > 50
    assert sum("\n        for " in source for source in sources) > 10


def test_the_printed_code_compiles(eager_rolling, on_reference):
    check(range(1000, 1012), "numba")


@pytest.mark.slow
@pytest.mark.parametrize("saving", [2, repeats.LEAST_SAVING])
def test_many_more_in_numpy(saving, in_plain_python, monkeypatch):
    monkeypatch.setattr(repeats, "LEAST_SAVING", saving)
    check(range(2000, 3000), "numpy")


@pytest.mark.slow
def test_many_more_compile(on_reference):
    check(range(5000, 5100), "numba")


@pytest.mark.slow
def test_on_each_target(eager_rolling, target):
    check(range(7000, 7012), target)
