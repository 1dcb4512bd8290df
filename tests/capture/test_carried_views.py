"""A name that each iteration binds to a view of a new array, such as the real part of a transform."""

import pytest
from support.oracle import assert_matches, prepare

SETUP = """
u, v = np.random.default_rng(0).random((2, 6, 8)).copy()
u, v, k = u.copy(), v.copy(), np.linspace(0.5, 1, 8)
def smooth(a):
    return np.fft.ifft2(np.fft.fft2(a) * k)
"""
STEPS = [
    "u = smooth(u * u).real",
    "u = np.real(smooth(u)); v += u",
    "u = smooth(u); u = u.imag",
    "z = smooth(u + v); u = z.real",
    "u = (u * (0.5 + 1j)).real",
    "u = smooth(u).real; u[0] = u[-1] = n",
    "u = smooth(u).real; u[u > 0.5] *= 0.5; u -= v",
    "z = smooth(u); z.imag[1:, ::2] = n; u = z.imag",
    "u = (u.ravel() + 1).reshape(6, 8)",
    "u = (u.T * 2).T",
    "u = np.pad(u, 1, 'wrap')[2:, :-2]",
    "for _ in range(2): u = smooth(u).real\n    v += u",
    "u = smooth(u).real\n    if u.max() < 0.8: break",
]
"""These need no first iteration in Python."""
ONCE_SETTLED = [
    "u += v; u = smooth(u).real",
    "old = u; u = smooth(u).real",
    "u, v = smooth(2 * u - v).real, u",
    "u[1:] = v[:-1]; u = np.pad(u, 1, 'wrap')[2:, :-2]",
]
ENTANGLED = [
    "u += 1; v += u; z = smooth(u); u, v = z.real, z.real",
    "u += 1; w = u * 2; w[0] = v[0]; u, v = w[::-1], w",
    "u += 1; z = smooth(u)\n    if n == 2: kept = z\n    u = z.real",
    "u += 1\n    if n == 3: break\n    z = smooth(u); u = z.real",
]


def loop(step):
    return f"for n in range(5):\n    {step}"


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("runs_before", [0, 1])
def test_the_loop_compiles_whole(step, runs_before, on_reference):
    report = assert_matches(loop(step), lambda: prepare(SETUP + loop(step) * runs_before))
    assert not report.split_loops


@pytest.mark.parametrize("step", ONCE_SETTLED)
def test_a_view_that_is_written_or_kept_needs_its_own_strides(step, on_reference):
    assert_matches(loop(step), lambda: prepare(SETUP))
    assert not assert_matches(loop(step), lambda: prepare(SETUP + loop(step))).split_loops


@pytest.mark.parametrize("step", ENTANGLED)
def test_memory_that_has_another_name_is_not_copied(step, on_reference):
    for setup in (SETUP, SETUP + loop(step)):
        assert_matches(loop(step), lambda setup=setup: prepare(setup), strict=False)


@pytest.mark.parametrize("step", [STEPS[6], ONCE_SETTLED[2]])
def test_compiled(step, matches_numpy):
    assert not matches_numpy(loop(step), SETUP + loop(step), rtol=1e-13).split_loops
