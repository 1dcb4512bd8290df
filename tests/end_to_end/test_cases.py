"""The cell files in `tests/cases` and `stencil_nb/bench/workloads`."""

import pytest
from support.cases import CASES, WORKLOADS, check
from support.oracle import ROOT

LONG_TO_COMPILE = ("aquifer", "epidemic", "laser_weld", "ocean_gyre", "plasma", "shock_tubes", "wildfire")


def in_tiers(paths):
    return [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * path.stem.startswith(LONG_TO_COMPILE))
        for path in paths
    ]


@pytest.mark.parametrize("path", in_tiers(CASES))
def test_case(path, eager_threads):
    check(path, threads=1)
    check(path, threads=3)
    check(path, target="numpy")
    check(path, target="auto")


@pytest.mark.parametrize("path", WORKLOADS, ids=lambda path: path.stem)
def test_workload_and_that_a_new_size_compiles_nothing(path, eager_threads):
    check(path, threads=1, size=(21, 5))
    assert check(path, threads=4, size=(45, 4)).compile_seconds == 0


@pytest.mark.parametrize("path", in_tiers(CASES + WORKLOADS))
@pytest.mark.sampled(3)
def test_on_a_device(path, device_target, device_orders):
    if path.stem == "subnormals_are_kept" and device_target == "jax:cpu":
        pytest.skip("XLA's runtime has the processor flush subnormals")
    for _ in device_orders:
        check(path, device_target, **({"size": (21, 5)} if path in WORKLOADS else {}))


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/cells/*/*.py")), ids=lambda path: path.stem)
def test_an_everyday_cell_runs_whole(path):
    pytest.importorskip("scipy")
    assert not check(path).split_loops
