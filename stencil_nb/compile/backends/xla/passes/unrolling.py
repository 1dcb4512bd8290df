"""How many iterations bring every array back to the memory that it started in.

XLA gives each place in a loop's state one memory for good. An iteration that swaps two arrays, or computes an
array from its own neighbours, would end in copies. That many iterations in a row end in none.
"""

import math
from collections import Counter
from collections.abc import Callable

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_MOST_ITERATIONS = 6
_MOST_STATEMENTS = 240


def period(loop: ir.Loop, renews: Callable[[ir.Assign], bool]) -> int:
    following: dict[ir.Symbol, ir.Symbol] = {
        c.symbol: c.following for c in loop.carries if isinstance(c.symbol, ir.Buffer)
    }
    fresh = {statement.buffer for statement in loop.body if isinstance(statement, ir.Allocate)}
    periods = []
    for first in following:
        chain: list[ir.Symbol] = [first]
        while chain[-1] in following and following[chain[-1]] is not first:
            chain.append(following[chain[-1]])
        if chain[-1] in following or (chain[-1] in fresh and first not in following.values()):
            periods.append(len(chain))
    # An array that is computed anew from its own neighbours takes turns with a second memory.
    renewals = Counter(s.target.buffer for s in loop.body if isinstance(s, ir.Assign) and renews(s))
    periods += [1 + count % 2 for buffer, count in renewals.items() if buffer not in fresh]
    iterations = math.lcm(*periods)
    size = sum(isinstance(s, ir.Assign | ir.Reduce) for s in walk.statements(loop.body))
    return iterations if iterations <= _MOST_ITERATIONS and iterations * size <= _MOST_STATEMENTS else 1
