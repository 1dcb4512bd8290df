"""The cell files in `tests/cases` and `stencil_nb/bench/workloads`, and how one is checked."""

from support.oracle import ROOT, assert_matches, prepare, read_case, run

CASES = sorted((ROOT / "tests/cases").glob("*/*.py"))
WORKLOADS = sorted((ROOT / "stencil_nb/bench/workloads").glob("*.py"))


def check(path, target="numba", threads=None, check=False, **variables):
    setup, cell, options = read_case(path)
    strict = "strict" in options and target != "auto"
    report = assert_matches(
        cell,
        lambda: prepare(setup, path, **variables),
        rtol=float(options.get("rtol", 0)),
        raises=options.get("raises"),
        strict=strict,
        target=target,
        threads=threads,
        check=check,
    )
    if strict and target != "numpy":
        assert report.kernels
        assert not report.fallbacks
    return report


def run_workload(name, size, **options):
    path = ROOT / f"stencil_nb/bench/workloads/{name}.py"
    setup, cell, _ = read_case(path)
    return run(cell, prepare(setup, path, size=size), **options)
