"""Collective calls: products for which a rank needs more of an array than its block and a halo.

Each is made from a `CallPlan` when a launch starts, by all ranks together. Compiled code then calls it with
the rank's blocks. It derives its messages from the arrays' distributions, and has received them all by the
time it returns.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.algebra.dense_transposes import transposing
from stencil_nb.compile.backends.mpi.algebra.sparse import prepared_product
from stencil_nb.compile.backends.mpi.algebra.summa import Summa
from stencil_nb.compile.distribute.exchange_plan import CallPlan
from stencil_nb.compile.ir.contraction import Contraction
from stencil_nb.compile.ir.routines import SparseProduct, Transposition


def collective(
    plan: CallPlan, communicator: Any, objects: Sequence[Any], threads: int
) -> Callable[..., None]:
    """A function of the rank's buffers, the result's first. `objects` are the call's other arguments."""
    on_blocks = _on_blocks(plan, communicator, objects, threads)
    places = [boxes.key(operand.local) for operand in plan.operands]

    def call(*buffers: np.ndarray) -> None:
        try:
            on_blocks(*(buffer[place] for buffer, place in zip(buffers, places, strict=True)))
        except BaseException as error:
            if communicator.size > 1:  # If anything caught the error, the others would wait for ever.
                error.add_note(f"The other ranks were waiting for this one in {plan.routine.name}.")
                sys.excepthook(type(error), error, error.__traceback__)
                communicator.Abort(1)
            raise

    return call


def _on_blocks(
    plan: CallPlan, communicator: Any, objects: Sequence[Any], threads: int
) -> Callable[..., None]:
    if isinstance(plan.routine.meaning, Contraction):
        return Summa(plan.routine.meaning, plan.operands, communicator, threads)
    if isinstance(plan.routine.meaning, Transposition):
        return transposing(plan.routine.meaning.order, plan.operands, communicator)
    if isinstance(plan.routine.meaning, SparseProduct):
        return prepared_product(objects[0], plan.operands[0], plan.operands[1], communicator)
    raise TypeError(f"{plan.routine.name} has no collective form")
