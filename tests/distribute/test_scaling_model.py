"""The scaling model in the benchmarks, against the messages that ranks send each other."""

import collections
import importlib

import pytest
from support import reference_ranks
from support.cases import run_workload
from support.oracle import ROOT

from stencil_nb.compile.distribute.exchange_plan import INITIAL_TAG
from stencil_nb.runtime.dispatch import builds


@pytest.mark.parametrize(("ranks", "depth"), [(8, 1), (8, 2), (27, 1), (27, 2)])
def test_the_model_gives_the_messages_and_bytes_of_a_step(ranks, depth, monkeypatch, fresh_sites):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    model, shape, steps = importlib.import_module("scaling_model"), (18, 18, 18), 4
    backend = reference_ranks.Backend(ranks)
    monkeypatch.setattr(builds, "load_backend", lambda target: backend)
    # The launch fills the halos for the first steps.
    run_workload("heat3d", (18, steps + depth), target="numba", strict=True, schedule=f"halo={depth}")
    (machine,), received = backend.machines, collections.defaultdict(list)
    for tag, receiver, size in machine.sent:
        received[receiver] += [size] * (tag != INITIAL_TAG)
    messages, size = (max(map(total, received.values())) / steps for total in (len, sum))
    assert (messages, size) == model.counted(machine.program, ranks, depth)

    step = model.modelled(shape, model.least_surface(shape, ranks), depth)
    assert step.messages == messages
    if ranks == 27:
        assert step.bytes == pytest.approx(size)
    else:  # Each of eight ranks has fixed edges, which the model counts too.
        assert size < step.bytes < size * (9 / 8) ** 2 + 1
