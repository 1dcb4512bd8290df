"""Appends, stores and prints that wait on tapes while a compiled loop goes on."""

import contextlib
import io
import random
import signal

import numpy as np
import pytest
from support.generators.logged_loops import LoggedSweeps
from support.generators.time_loops import SHAPINGS, draw_schedule
from support.oracle import assert_matches, prepare, run, usable
from support.random_programs import seeds
from support.tiers import switching_at_random

from stencil_nb.compile.capture.effects import tapes as captured
from stencil_nb.runtime.launch import stepping

SETUP = """
import collections, io, sys
u, log, other, table = np.linspace(0, 1, 30).reshape(5, 6), [], [1.5, 2.5], {}
"""
STEP = "for n in range(23):\n    u[1:-1] = 0.25 * (u[2:] + u[:-2]) + 0.33\n    "
WHOLE = [
    "log.append(u.max())",
    "log.append((n, float(u[2, 2]), u[0, 0] > 0, 'step', None, 0.5 * n))",
    "log.append([n, {'top': u.astype(np.float32).max()}]); other.append(complex(1, 2) * u[1, 1])",
    "log.append(max(0, u[1, 1] - 0.49))",
    "log.append(u.copy()); other.append(u.T * 2)",
    "log.append((n, u[1].copy(), np.round(u.T, 2), u[2].tolist(), u[1, 1].item()))",
    "log.append(u)",
    "log.append(u[1]); other.append((u * 1j).imag[1:].T)",
    "log += [u.max(), n]",
    "print('-' * 9 + '>', 'high' if u[2, 2] > 0.634 else 'low')",
    "log.extend([n, u[1, 1]]); other.extend(u[2])",
    "if n % 3: log.append(n)\n    else: log.append(u.copy())",
    "for k in range(3):\n        u *= 0.9\n        log.append((k, u.min()))",
    "log.append(u.max())\n    if len(log) % 4 == 0: print(len(log), log[-1])",
    "other.append(u.max())\n    if abs(other[-1] - other[-2]) < 1e-9: break",
    "u += 0.01 * other[-1]; other.append(other[-1] * 0.5)",
    "log.append((n, u[2, 2])); print('%3d: %.4f' % log[-1])",
    "if other: other.append(n)",
    "table[n] = u.copy()",
    "table[f'step {n % 5}'] = u[2, 2]; log.append(f'{n:03d}')",
    "table[n, 2] = (n, u.max())",
    "other[n % 2] = u[2, 2]",
    "print(f'{n:4d} {u.max():.3e} {u[1, 1]!r} {n=} {u[2, 2]:{8}.2f}')",
    "print('step', n, u[1, 1], u[1, :3], round(u[2, 2], 3), sep=' | ', end=';', flush=True)",
    "print('{} and {top:.2f}'.format(n, top=u.max()), 'at ' + str(n)); print()",
    "if u[2, 2] > 0.634: print('high', file=sys.stdout)\n    sys.stdout.write(f'{n}\\r')",
    "parts = []\n    for k in range(3): parts.append(u * k)\n    u += 0.01 * (parts[1] - parts[2])",
]
IN_PYTHON = [
    "u = u * 0.9; log.append(u[1])",
    "u = u * 0.9; log.append(u)",
    "kept = u + 1; log.append(kept); kept *= 2",
    "pair = [n, 1]; log.append(pair); other.append(pair)",
    "log.append(u.max()); u -= 0.01 * np.mean(log)",
    "log.append(u.max()); u -= 0.01 * log[0]",
    "log.append(n); print(log)",
    "log.append(n); u += 5 in log",
    "table[n] = u[1, 1]; u += 0.001 * len(table)",
    "print('%d' % u[1, 1], round(u[1, 1]))",
    "k = 0\n    while k < n % 3: k += 1; u *= 0.9; log.append(k)",
    "print(u[0], u.__imul__(0.5)[0])",
    "parts = [u]\n    for part in parts:\n        if len(parts) < 3: parts.append(part * 2)",
]


@pytest.fixture
def short_tapes(monkeypatch, fresh_sites):
    monkeypatch.setattr(captured, "_MOST_ROWS", 8)
    monkeypatch.setattr(captured, "_FEWEST_ROWS", 1)


@pytest.mark.parametrize("effect", WHOLE)
def test_the_loop_stays_whole(matches_numpy, short_tapes, effect):
    report = matches_numpy(STEP + effect, SETUP)
    assert not report.split_loops


@pytest.mark.parametrize("effect", IN_PYTHON)
def test_what_cannot_wait_runs_in_python(on_reference, effect):
    assert_matches(STEP + effect, lambda: prepare(SETUP), strict=False)


@pytest.mark.parametrize(
    ("shown", "is_whole"),
    [
        ("u.sum(), u.T.mean(), u.std()", True),
        ("f'{abs(np.sum(u**2) - mass) / mass:.2e}', -np.linalg.norm(u - 1)", True),
        ("np.sum(np.exp(u), axis=0)[:2].tolist()", False),
        ("'%r' % np.sqrt((u * u).sum()), np.tanh(u[0]).max(), np.sin(0.1 * n)", True),
        ("u[1:-1, 1:-1].sum(), u.T[::2, ..., 1:].mean()", True),
        ("1 / float(u.sum())", False),
        ("top(u) / u.sum()", True),
    ],
)
def test_printed_digits_are_numpys(matches_numpy, shown, is_whole):
    setup = "u = np.random.default_rng(0).random((50, 70))\nmass = np.sum(u**2)"
    report = matches_numpy(f"{STEP}print({shown})", f"{setup}\ndef top(a): return np.max(a * a)")
    assert bool(report.split_loops) != is_whole


def test_on_a_device(short_tapes, device_target):
    effects = "log.append(u.max())\n    if n % 5 == 0: other.append(u.copy()); print(n, len(log))"
    assert not assert_matches(STEP + effects, lambda: prepare(SETUP), target=device_target).split_loops


def test_on_threads(matches_numpy, eager_threads):
    effects = "log.append((u[40, 3], u.max()))\n    if n % 5 == 0: other.append(u.copy())"
    setup = SETUP + "u = np.random.default_rng(0).random((90, 40))"
    assert not matches_numpy(STEP + effects, setup, threads=2).split_loops


@pytest.mark.parametrize(
    ("setup", "effect"),
    [
        ("log = collections.deque(maxlen=3)", "log.append(u.max())\nlog = list(log)"),
        ("log = collections.defaultdict(list)", "log['top'].append(u.max())"),
        ("other = log", "log.append(n); other.append(len(log))"),
        (
            "file = io.StringIO()",
            "file.write(f'{n},{u.max()}\\n'); print(n, file=file)\ntext = file.getvalue()",
        ),
        ("def note(x):\n    log.append(x.max())", "note(u); note(2 * u)"),
    ],
)
def test_other_receivers(matches_numpy, setup, effect):
    assert not matches_numpy(STEP + effect, SETUP + setup).split_loops


def test_two_names_that_become_one_list(target):
    namespace, cell = prepare(SETUP), STEP + "log.append(n); u += 0.01 * len(other)"
    run(cell, namespace, target=target)
    expected = prepare(SETUP)
    for each in (namespace, expected):
        each.update(u=np.ones((5, 6)), log=[])
        each["other"] = each["log"]
    run(cell, namespace, target=target), exec(cell, expected)
    np.testing.assert_allclose(namespace["u"], expected["u"], rtol=1e-14)


@pytest.mark.parametrize(
    ("ending", "raises"),
    [
        ("if u[2, 2] > 0.634: break", None),
        ("if u[2, 2] > 0.634: raise ValueError(n)", "ValueError"),
        ("u[int(n * u[2, 2]), 0] = 1", "IndexError"),
        ("other[n - 2] = 0.5", "IndexError"),
        ("u *= 1e30", None),
        ("print(f'{u[1, 1]:d}')", "ValueError"),
    ],
)
def test_output_is_complete_and_not_repeated_however_the_loop_ends(matches_numpy, ending, raises):
    cell = f"{STEP}log.append(n); print(n)\n    {ending}\n    print('after'); log.append(-n)"
    matches_numpy(cell, SETUP, raises=raises, strict=False)


@pytest.mark.parametrize(
    ("setup", "effect", "raises"),
    [
        ("file = io.StringIO(); file.close()", "print(n, file=file)", "ValueError"),
        ("file = io.TextIOWrapper(io.BytesIO(), 'cp1252')", "print('Δ', n, file=file)", "UnicodeEncodeError"),
        ("file = io.TextIOWrapper(io.BytesIO(), 'ascii')", "file.write(f'é{n}')", "UnicodeEncodeError"),
    ],
)
def test_output_that_cannot_be_written_raises_in_the_first_step(matches_numpy, setup, effect, raises):
    matches_numpy(STEP + effect, SETUP + setup, raises=raises, strict=False)


def test_a_full_disk_loses_no_log():
    class Full(io.StringIO):
        def write(self, text):
            raise OSError("no space")

    namespace = prepare("u, log = np.zeros(9), []", file=Full())
    with pytest.raises(OSError, match="no space"):
        run("for n in range(50):\n    u += 1\n    print(n, file=file)\n    log.append(n)", namespace)
    assert len(namespace["log"]) == namespace["u"][0] == namespace["n"] + 1


def test_output_appears_as_the_run_goes_and_is_complete_after_an_interrupt(monkeypatch):
    class Interrupting(io.StringIO):
        def write(self, text):
            if not self.tell():
                signal.raise_signal(signal.SIGINT)
            return super().write(text)

    monkeypatch.setattr(stepping, "_LONGEST_SILENCE", 0.001)
    namespace, printed = prepare("u, log = np.zeros(10_000), []"), Interrupting()
    with contextlib.redirect_stdout(printed), pytest.raises(KeyboardInterrupt):
        run("for n in range(10**12):\n    u += 1\n    log.append(n)\n    print(n)", namespace, strict=True)
    steps = list(range(int(namespace["u"][0])))
    assert namespace["log"] == list(map(int, printed.getvalue().split())) == steps
    assert namespace["n"] == steps[-1]


def test_check_prints_once(capsys):
    report = run(STEP + "print(n)", prepare(SETUP), check=True)
    assert capsys.readouterr().out.split() == list(map(str, range(23)))
    assert report.checked


def test_a_loop_that_only_prints_is_not_compiled(capsys):
    assert not run("for n in range(3): print(u[n, 0])", prepare(SETUP), strict=True).kernels


def test_a_logged_scalar_keeps_temporal_blocking():
    cell = "for n in range(40):\n    v[1:-1] = 0.5 * (u[2:] + u[:-2])\n    u, v = v, u\n    log.append(n)"
    report = run(cell, prepare("u, v, log = np.ones((400, 50)), np.ones((400, 50)), []"), schedule="depth=4")
    assert report.kernels[0]._iterations_in_a_pass == 4


@pytest.mark.parametrize("bar", ["tqdm(numbers, **shown)", "trange(23, **shown)"])
@pytest.mark.parametrize("ending", ["pass", "break"])
def test_progress_bars(matches_numpy, bar, ending):
    setup = """
        from tqdm import tqdm, trange
        import io
        u, numbers = np.linspace(0, 1, 30), np.arange(23)
        shown = dict(file=io.StringIO(), mininterval=0, miniters=1)
    """
    cell = f"""
        bar = {bar}
        for n in bar:
            u[1:-1] = 0.25 * (u[2:] + u[:-2])
            bar.set_postfix(top=u.max(), refresh=False)
            if n == 17: {ending}
        ticks, postfix, closed = bar.n, bar.postfix, bar.disable
        del bar, shown
    """
    report = matches_numpy(cell, setup)
    assert not report.split_loops


def check_random_loop(seed, **options):
    program, rng = LoggedSweeps(seed), random.Random(seed)
    setup = program.setup(rng)
    schedule = f"{draw_schedule(rng)},{SHAPINGS[seed % len(SHAPINGS)]}"
    print(f"{setup}\n# %% stencil --schedule {schedule}\n{program.cell}")
    assert_matches(
        program.cell, lambda: prepare(setup), raises=..., strict=False, schedule=schedule, **options
    )


@pytest.mark.parametrize("seed", seeds(range(12), range(12, 300)))
def test_random_loops(seed, short_tapes, eager_threads):
    check_random_loop(seed, threads=1 + seed % 3)
    with switching_at_random(seed):
        check_random_loop(seed, target="auto")


@pytest.mark.parametrize("seed", seeds((), range(300, 340)))
def test_random_loops_on_a_device(seed, short_tapes, device_target):
    check_random_loop(seed, target=device_target)


@pytest.mark.parametrize("seed", seeds((), range(340, 360)))
def test_random_loops_on_ranks(seed, short_tapes):
    check_random_loop(seed, target=usable("mpi:2"))
