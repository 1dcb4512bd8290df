"""Time the workloads on some targets, interleaved, with every answer checked against Numba's."""

from collections.abc import Sequence

from stencil_nb.bench import table
from stencil_nb.commands import CommandError
from stencil_nb.commands.shell import say
from stencil_nb.compile.errors import TargetError


def bench(
    workloads: Sequence[str], targets: Sequence[str], size: tuple[int, int] | None, rounds: int, schedule: str
) -> int:
    try:
        for row in table.rows(workloads, targets, size, rounds, schedule):
            say(row)
    except (table.WrongAnswer, TargetError, MemoryError) as error:
        raise CommandError(str(error)) from None
    return 0
