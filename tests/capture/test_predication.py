"""Elements that NumPy does not compute raise no flag, so no step has to be replayed."""

import pytest

from stencil_nb.runtime.launch.start import Running

SETUP = "r, out, z = np.arange(999.0) % 5 - 1, np.ones(999), np.zeros(999, complex)"


@pytest.mark.parametrize(
    "step",
    [
        "m = r > 0; out[m] += out[m] / r[m]",
        "out[r > 0] = np.log(r[r > 0]) + r[r > 0] ** -1.5 + np.sqrt(r[r > 0])",
        "out += (1 / r[r != 0]).max()",
        "np.divide(out, r, out=out, where=r != 0)",
        "for i in range(999):\n        if r[i] > 0: out[i] += out[i] / r[i] + np.sqrt(r[i])",
        "out += abs(z)",
    ],
)
def test_no_false_flag(matches_numpy, monkeypatch, step):
    monkeypatch.setattr(Running, "replay", lambda *_: pytest.fail("a step was replayed"))
    matches_numpy(f"for n in range(5):\n    {step}", SETUP, rtol=1e-15, target="numba")
