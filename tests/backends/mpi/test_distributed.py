"""`stencil_nb.distributed`, in scripts under a real `mpiexec`."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.processes import under_mpiexec

SCRIPTS = Path(__file__).with_name("scripts")
PARTS = ["making", "kernels", "outside_kernels", "views", "masks_and_parts", "refusals", "saving"]
PARTS += [
    "every_rank_logs",
    "one_rank_reports",
    "ranks_that_differ",
    "one_rank_alone",
    "types",
    "float_errors",
]

IMPORTS = "import sys\nfrom mpi4py import MPI\nfrom stencil_nb import distributed\n"


@pytest.mark.parametrize(
    "runs",
    [
        [(2, PARTS), (4, ["making", "slabs", "blocks", "interior", "kept_views", "saving"])],
        pytest.param(
            [(1, PARTS), (3, PARTS), (8, [*PARTS, "slabs", "blocks", "kept_views"])], marks=pytest.mark.slow
        ),
    ],
    ids=["quick", "all"],
)
def test_arrays_kernels_and_files(runs, tmp_path):
    np.save(tmp_path / "foreign.npy", np.arange(35.0).reshape(5, 7).astype(">f8").T)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "foreign.npy").read_bytes()[:-8])
    for ranks, parts in runs:
        done = under_mpiexec(ranks, SCRIPTS / "distributed_arrays.py", tmp_path, *parts)
        assert done.stdout.split() == parts, done.stderr
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("ranks", "parts"),
    [
        (4, ["own_parts", "operators", "threads"]),
        *(
            pytest.param(
                count,
                ["operators", "more_operators", "loops", "overflow", "interrupted"],
                marks=pytest.mark.slow,
            )
            for count in (1, 3, 4)
        ),
    ],
)
def test_dense_products(ranks, parts):
    done = under_mpiexec(ranks, SCRIPTS / "dense_products.py", *parts)
    assert done.stdout.split() == parts, done.stderr


@pytest.mark.slow
def test_an_exception_in_a_product_ends_the_job_even_if_it_is_caught():
    done = under_mpiexec(3, SCRIPTS / "dense_products.py", "out_of_memory")
    assert done.stderr.count("MemoryError: no room for a panel") == 1
    assert "Raised on rank 1 of 3" in done.stderr
    assert not done.stdout


@pytest.mark.parametrize(("failing", "reporter"), [("== 1", 1), ("> 0", 1), (">= 0", 0)])
@pytest.mark.sampled(3)
def test_an_exception_is_printed_once_and_ends_all_ranks(failing, reporter, tmp_path):
    script = tmp_path / "failing.py"
    script.write_text(
        "from stencil_nb import distributed\n"
        "u = distributed.zeros(9); print(open('/proc/self/maps').read(), flush=True)\n"
        f"if distributed.rank() {failing}: raise KeyError('no such field')\n"
        "distributed.gather(u, root=None)\n"
        "print('finished')\n"
    )
    done = under_mpiexec(3, script)
    assert done.stderr.count("KeyError: 'no such field'") == 1
    assert 'failing.py", line 3' in done.stderr
    assert f"Raised on rank {reporter} of 3" in done.stderr
    assert "finished" not in done.stdout
    assert not any(Path(file).exists() for file in re.findall(r"/dev/shm/mpich_shm_\w+_\d+", done.stdout))


@pytest.mark.parametrize("leaving", ["sys.exit()", "MPI.Finalize()"])
@pytest.mark.sampled(50)
def test_a_rank_that_leaves_early_ends_the_others(leaving, tmp_path):
    script = tmp_path / "leaving.py"
    script.write_text(
        f"{IMPORTS}u = distributed.zeros(9)\nif distributed.rank() == 1: {leaving}\ndistributed.gather(u)\n"
    )
    place = "sys.exit() on line 5" if "exit" in leaving else "the end of the script"
    assert under_mpiexec(3, script).stderr.count(f"rank 0 is at gather, and rank 1 at {place}") == 1


def test_a_script_goes_on_after_it_has_finalised_mpi(tmp_path):
    script = tmp_path / "finalising.py"
    script.write_text(f"{IMPORTS}MPI.Finalize()\nif distributed.rank() == 0: raise KeyError('afterwards')\n")
    assert "KeyError: 'afterwards'" in under_mpiexec(2, script).stderr


def test_interrupts_that_arrive_apart_stop_all_ranks_after_one_step():
    done = under_mpiexec(2, SCRIPTS / "interrupted_ranks.py")
    assert done.stdout.split() == ["whole"] * 3, done.stderr
