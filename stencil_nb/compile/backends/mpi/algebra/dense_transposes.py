"""A transposed copy on ranks. Each sends every other the part of its block that lies in the other's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mpi.algebra.dense_blocks import Blocks, Move
from stencil_nb.compile.distribute.exchange_plan import Operand
from stencil_nb.compile.ir.contraction import Window


def transposing(order: Sequence[int], operands: Sequence[Operand], communicator: Any) -> Callable[..., None]:
    """A function of the rank's blocks of the result and of the source."""
    rank, labels = communicator.rank, tuple(order)
    result, source = (
        Blocks(
            Window(boxes.whole(each.shape), axes, labels),
            each.shape,
            each.distribution,
            rank,
            communicator.size,
        )
        for each, axes in zip(operands, (tuple(range(len(labels))), labels), strict=True)
    )
    sends, receives = source.fetching(result.owned)
    move = Move.of(sends, source.owned[rank], receives, result.owned[rank])

    def transpose(out: np.ndarray, block: np.ndarray) -> None:
        move.start(communicator, source.view(block), result.view(out))()

    return transpose
