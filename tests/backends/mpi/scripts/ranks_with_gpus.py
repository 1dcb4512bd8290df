"""Run under mpiexec: `ranks_with_gpus.py fake|real PART ...`. Rank 0 prints the name of each that passes.

The stand-in for CuPy holds its work back until the host waits for it, so a missing wait gives a wrong result.
"""

import contextlib
import functools
import os
import sys
import threading
import types
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from support import fake_cupy

import stencil_nb
from stencil_nb import distributed
from stencil_nb.compile.backends.batch_size import BatchSize
from stencil_nb.compile.backends.cuda.devices import nvrtc
from stencil_nb.compile.backends.cuda.run import executable
from stencil_nb.compile.backends.mpi.gpu import cards, channels
from stencil_nb.compile.backends.mpi.rank import transfers
from stencil_nb.compile.errors import TargetError

RANK, TARGET, AWARE = distributed.rank(), "mpi+cupy", "STENCIL_NB_GPU_AWARE_MPI"
PLATE = np.arange(48 * 20.0).reshape(48, 20) % 13
SMOOTH = "for n in range(steps):\n    u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:]) / 3\n"
MIXED = """\
for n in range(steps):
    alive[...] = np.roll(alive, 1, 0) ^ (u > 6)
    heat[1:] += heat[:-1] * alive[:-1]
    u[1:-1] = u[2:] - np.roll(u, 1, 1)[:-2] / 2 + heat[2:]
    u /= abs(u).max() / 12
    trace[n] = u[40, 3]
    log.append(heat.max())
"""


def check(cell, fields, schedule="", target=TARGET, **others):
    """`fields` are distributed. Returns the namespace and the report."""
    want = {"np": np} | {name: value.copy() for name, value in fields.items()}
    got = {"np": np} | {name: distributed.scatter(value) for name, value in fields.items()}
    for namespace in (want, got):
        namespace |= {name: getattr(value, "copy", lambda v=value: v)() for name, value in others.items()}
    exec(cell, want)
    report = stencil_nb.run(cell, got, target, strict=True, schedule=schedule)
    for name in (*fields, *others):
        value = distributed.gather(got[name], None) if name in fields else got[name]
        np.testing.assert_array_equal(value, want[name], name, strict=True)
    return got, report


def mixed(schedule):
    fields = {"u": PLATE, "heat": PLATE.astype(np.float32)[:, ::-1].copy(), "alive": PLATE % 3 == 0}
    return check(MIXED, fields, schedule, steps=7, trace=np.ones(9), log=[])[1]


@contextlib.contextmanager
def calls_of(owner, name, note):
    """`note` gets the arguments of each call, ahead of it."""
    original = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *arguments: (note(*arguments), original(*arguments))[1]):
        yield


def results():
    for schedule in ("resident=off,halo=1", "halo=3,overlap=on", "resident=on"):
        mixed(schedule)
    noisy = f"rng = np.random.default_rng(0)\n{SMOOTH}    u += rng.random(u.shape)"
    check(noisy, {"u": PLATE}, "halo=3", steps=7)
    report = check(SMOOTH, {"u": PLATE}, "depth=3,halo=6", steps=20)[1]
    assert "trips in each pass" in repr(report)


def ranks_that_tune_apart():
    """One has a resident kernel, one tiles and one plain launches, each in batches of another length."""
    own = [{"resident": True}, {"depth": 3}, {"resident": False, "overlap": False}][RANK]
    generate = executable.generate
    with (
        mock.patch.object(executable, "generate", lambda p, asked, d: generate(p, replace(asked, **own), d)),
        mock.patch.object(BatchSize, "iterations", lambda *_: 2 + RANK),
    ):
        report = check(SMOOTH, {"u": PLATE}, "halo=5", steps=23)[1]
        mixed("halo=2")
    assert ("trips in each pass" in repr(report), "resident=on" in repr(report)) == (RANK == 1, RANK == 0)


def both_paths():
    for setting, words in (("0", "pass through pinned memory"), ("1", "MPI reads the GPU's memory")):
        exchanges = []
        cupy.contexts.clear()
        with (
            mock.patch.dict(os.environ, {AWARE: setting}),
            calls_of(channels.Exchange, "start", lambda exchange, _, e=exchanges: e.append(exchange)),
        ):
            assert words in repr(mixed(f"resident=off,halo=1,tile=1{setting}"))  # The tile makes a new build.
        messages = [m for each in exchanges for side in (each._in, each._out) for m in side.messages.values()]
        on_the_card = [range(*bounds) for bounds in cupy.emulator._memories]
        memories = on_the_card if setting == "1" else cupy.pinned
        assert messages and all(any(each.address in memory for memory in memories) for each in messages)
    assert {thread for thread, _ in set(cupy.contexts)} - {
        threading.get_ident()
    }  # The heartbeat calls MPI too.


def overlap():
    for schedule in ("halo=1", "halo=4", "halo=1,overlap=off"):
        events = []

        def launched(calls, events=events):
            events += [call.kernel.name.partition("_")[0] for call in calls]

        def waited(requests, events=events):
            if any(isinstance(request, MPI.Prequest) for request in requests):
                cards.card_of_this_rank("")._stream.synchronize()
                events.append("wait")

        with calls_of(cupy.emulator, "launch", launched), calls_of(transfers, "wait", waited):
            check(SMOOTH, {"u": PLATE}, f"resident=off,{schedule}", steps=12)
        text, exchanges = " ".join(events), 2 if schedule == "halo=4" else 12
        interior = "" if "overlap=off" in schedule else "control kernel "
        assert text.count(f"copy {interior}wait copy control") >= exchanges, text  # Packing is a `copy`.
        assert text.count("wait") == 1 + exchanges


def few_looks():
    """Between two exchanges of a deep halo, the steps are one graph, and the host does not look."""
    counts = []
    for steps in (16, 16, 96):
        before, namespace = dict(cupy.log), {"u": distributed.scatter(PLATE), "steps": steps}
        stencil_nb.run(SMOOTH, namespace, TARGET, strict=True, schedule="resident=off,halo=8")
        counts.append(np.array([cupy.log[name] - before[name] for name in ("graphs", "waits")]))
    graphs, waits = counts[2] - counts[1]
    assert graphs == 10 and waits < 80


def staying():
    want, got = {"u": PLATE.copy(), "steps": 3}, {"u": distributed.scatter(PLATE), "steps": 3}
    u = got["u"]

    def moved(cell=SMOOTH):
        before = cupy.log["up"], cupy.log["down"]
        exec(cell, want)
        stencil_nb.run(cell, got, TARGET, strict=True, schedule="halo=2")
        return cupy.log["up"] - before[0], cupy.log["down"] - before[1]

    assert moved()[0] > 0 and moved() == (0, 0)
    assert u.max() == want["u"].max() and moved() == (0, 0)  # The CPU has only read it.
    for array in (u, want["u"]):
        array[5:40] += 1
    assert moved()[0] > 0
    view, owned = u.local, u.owned
    for _ in range(2):
        moved()
        np.testing.assert_array_equal(view, want["u"][owned])
        view *= 2
        want["u"] *= 2
    del view
    for _ in range(2):
        moved("u = u + 1")
    assert moved("u = u + 1") == (0, 0)
    np.testing.assert_array_equal(distributed.gather(got["u"], None), want["u"])


def raises_as_numpy(cell, kind):
    want = {"u": PLATE.copy(), "where": np.array([2, 4]), "steps": 9}
    got = want | {"u": distributed.scatter(PLATE), "where": want["where"].copy()}
    for run in (lambda: exec(cell, want), lambda: stencil_nb.run(cell, got, TARGET, schedule="halo=2")):
        with pytest.raises(kind):
            run()
    np.testing.assert_array_equal(distributed.gather(got["u"], None), want["u"])
    np.testing.assert_array_equal(got["where"], want["where"])


def errors():
    raises_as_numpy(f"{SMOOTH}    u[where, 1] += 1\n    where += 9", IndexError)
    for setting, factor in (("over", 1e70), ("under", 1e-70)):
        with np.errstate(**{setting: "raise"}):
            raises_as_numpy(f"{SMOOTH}    where += 1\n    u[40:] *= {factor}", FloatingPointError)
    with warnings.catch_warnings(record=True, action="always") as caught:
        cell = f"{SMOOTH}    u[-1] *= 1e70"
        stencil_nb.run(cell, {"u": distributed.scatter(PLATE), "steps": 6}, TARGET, strict=True)
    assert bool(caught) == (distributed.ranks() - 1 == RANK)


def products():
    """The rank's host makes them, between two kernels."""
    dense = np.arange(240.0 * 240).reshape(240, 240) % 5
    check(
        "for n in range(2):\n    u[1:] -= u[:-1]\n    u[...] = (A @ u) % 7", {"A": dense, "u": dense.T.copy()}
    )


def choice_of_cards():
    def chosen(count, visible):
        cupy.cards = count
        cupy.contexts.clear()
        with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": visible}):
            card = cards.card_of_this_rank.__wrapped__("")
        with mock.patch("stencil_nb.compile.backends.cuda.devices.staging.BUFFER_BYTES", 64):
            card.upload(PLATE)  # In many pieces, and so on several threads.
        card._staging._lanes.clear()
        assert {number for _, number in cupy.contexts} == {card._number}
        return MPI.COMM_WORLD.allgather(card._number)

    assert chosen(4, "0,1,2,3") == [0, 1, 2]
    assert chosen(2, "0,1") == [0, 1, 0]
    assert chosen(1, str(RANK)) == [0, 0, 0]  # As under Slurm's --gpus-per-task.
    assert chosen(2, "2,3" if RANK else "0,1") == [0, 0, 1]
    with pytest.raises(TargetError, match=r"rank 1 has no GPU: on .*CuPy finds 0 GPUs"):
        chosen(int(RANK != 1), "")
    cupy.cards = 4
    check("u += 1", {"u": PLATE})
    assert cupy.cuda.runtime.getDevice() == RANK


def awareness():
    def is_aware(version="MPICH", is_hip=False, functions=None, **environment):
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.object(MPI, "Get_library_version", lambda: version),
            mock.patch.object(cards, "library", lambda: types.SimpleNamespace(**functions or {})),
        ):
            return cards.is_mpi_gpu_aware(types.SimpleNamespace(is_hip=is_hip))

    def only_cuda(kind, answer):
        answer._obj.value = kind == 0
        return 0

    mpich = functools.partial(is_aware, functions={"MPIX_GPU_query_support": only_cuda})
    assert mpich() and not mpich(is_hip=True) and not mpich(**{AWARE: "0"})
    assert mpich(UCX_TLS="rc,cuda_copy") and mpich(UCX_TLS="^tcp")
    assert mpich(UCX_TLS="^cuda_ipc") and mpich(UCX_TLS="sm,cuda", OMPI_MCA_pml="ob1", OMPI_MCA_btl="self")
    assert not any(mpich(UCX_TLS=each) for each in ("self,sm", "^cuda", "^cuda_copy", "rc,cuda_ipc"))
    open_mpi = functools.partial(is_aware, functions={"MPIX_Query_cuda_support": lambda: 1})
    assert open_mpi("Open MPI v5.0.3") and not open_mpi("Open MPI v4.1.4") and not is_aware()
    for transports, answer in ("self,vader", False), ("self,smcuda", True), ("^tcp", True):
        assert open_mpi("Open MPI v5.0.3", OMPI_MCA_pml="ob1", OMPI_MCA_btl=transports) == answer
    assert is_aware("CRAY MPICH 8.1", MPICH_GPU_SUPPORT_ENABLED="1") and not mpich("CRAY MPICH 8.1")
    with pytest.raises(TargetError, match="must be 0 or 1"):
        is_aware(**{AWARE: "yes"})
    with mock.patch.dict(os.environ, {"UCX_TLS": "all"}):  # The real library answers too, and survives.
        assert cards.is_mpi_gpu_aware(cards.card_of_this_rank("")) in (False, True)


with fake_cupy.installed() if sys.argv[1] == "fake" else contextlib.nullcontext() as cupy:
    if cupy:
        nvrtc.spills = lambda *_: False
    for part in sys.argv[2:]:
        globals()[part]()
        MPI.COMM_WORLD.Barrier()
        if RANK == 0:
            print(part, flush=True)
