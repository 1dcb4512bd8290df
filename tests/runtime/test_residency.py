"""Arrays stay on a device while Python cannot reach them, and come back before it can."""

import gc
import textwrap
import weakref

import pytest
from support.oracle import prepare

import stencil_nb
from stencil_nb.compile.backends.mirrors import Mirror

SETUP = """
import collections, contextlib, types
u, v, times, log = np.arange(12.0), np.ones(12), np.linspace(0, 1, 6), []
sim = types.SimpleNamespace(u=u, log=collections.deque())

def step(u, n):
    u[1:] += 0.5 * u[:-1]
    print("step", n)
    return u

def both(u, v):
    print(*[], end='')
    return v + u, u

def total():
    yield from (float(u[3]) for _ in range(3))

class Probe:
    value = property(lambda self: next(total()))
    def __str__(self): return str(next(total()))
    at = property(lambda self: u.copy().item)
    def __bool__(self): return next(total()) > 5
    def __enter__(self): log.append(next(total()))
    def __exit__(self, *_): log.append(next(total()))
    def append(self, item): u[2] += next(total())
    def __setitem__(self, key, item): u[4] = next(total())

probe = Probe()
"""
STAYS = [
    "print(n, f'{n / 2:.1f} {n!r:>{n}}', '%d' % n, '{}'.format(n), sep='-')",
    "log.append((n, 0.5 * n))",
    "sim.log.append(u[5])",
    "print(u.max())",
    "x = u[3]\nprint(x)",
    "if u.min() > 2: print('warm')",
    "step(u, n)",
    "u = step(u, n)",
    "u, v = both(u, v)",
    "try: v[0] = 1 / n\nexcept ZeroDivisionError: pass",
]
COMES_BACK = [
    "print(u)",
    "print(u.sum(), f'{u[1:3]}', probe)",
    "log.append(u.copy())",
    "log.append(u[1:])\nprint(log)",
    "probe.append(n)",
    "x = probe.value",
    "x = probe.at(3)\nlog.append(x)",
    "log.append(step(u, n)[3] + probe.value)",
    "x = step(v, n) @ u",
    "if probe: u[0] -= 1",
    "if u[3:4]: log.append(n)",
    "while not probe: u += 1",
    "with probe: u *= 2",
    "for x in total():\n    u += x",
    "for k, x in enumerate(u[:3]):\n    u += x\n    print(x)",
    "for probe[0] in range(2):\n    u += 1\n    print()",
    "a, b = u[:2]\nprint(a, b)",
    "w = u[:2]\na, b = step(w, n)",
    "u.sort()\nu[0] = 50",
    "w = u[u > 5]\nprint(len(w), w)",
    "match n:\n    case 2 if probe: log.append(1)",
    "def late(x=u.tolist()): return x\nlog.append(late())",
    "w = u.view(np.int64)\nw += 1",
    "w = u[::-2]\nw *= 2\nprint(end='')\nu[1] += w[0]",
]


@pytest.fixture
def target(device_target):
    return device_target


@pytest.fixture
def downloads(monkeypatch):
    made, download = [], Mirror.download
    monkeypatch.setattr(Mirror, "download", lambda mirror: made.append(1) or download(mirror))
    return made


def loop(body, head="for n in range(6):"):
    """The `*` keeps the `print` in Python, so that the loop runs in pieces."""
    return head + textwrap.indent(f"\nu[1:] += 0.25 * u[:-1]\n{body}\nprint(*[], end='')\nv += u", "    ")


@pytest.mark.parametrize("body", STAYS)
def test_data_stays(matches_numpy, downloads, body):
    matches_numpy(loop(body), SETUP, strict=False)
    assert 0 < len(downloads) <= 4 + 2 * ("try" in body)


@pytest.mark.parametrize(
    "head", ["for n in times:", "for k, n in enumerate(times):", "for n in [1, 2, 3, 4]:"]
)
def test_data_stays_in_a_loop_over_other_things(matches_numpy, downloads, head):
    matches_numpy(loop("u[0] = n", head), SETUP)
    assert len(downloads) == 2


@pytest.mark.parametrize("body", COMES_BACK)
def test_data_comes_back(matches_numpy, body):
    matches_numpy(loop(body), SETUP, strict=False)


def test_an_error_leaves_the_work_before_it(matches_numpy):
    matches_numpy(loop("assert n < 3"), SETUP, raises="AssertionError")


@pytest.mark.parametrize("last", ["print(*[], end='')", "print(end='')"])
def test_an_array_that_the_user_drops_is_never_fetched_or_kept(target, downloads, last):
    namespace = prepare("u = np.ones(50)")
    first = weakref.ref(namespace["u"])
    gc.disable()
    try:
        stencil_nb.run(f"for n in range(20):\n    u = u + np.roll(u, 1)\n    {last}", namespace, target)
    finally:
        gc.enable()
    assert first() is None and len(downloads) <= 2
    assert (namespace["u"] == 2**20).all()
