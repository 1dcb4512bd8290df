"""Choose a loop's unroll factor: the number of iterations that bring every array back to its first memory.

    for n: v = f(u); u, v = v, u      ->      for every second n: v = f(u); u = f(v)

XLA gives each slot of a loop's state one fixed memory. So an iteration that swaps two arrays, or computes an
array from its own neighbours, ends in copies. A whole period of such iterations ends in none.

Needs: nothing.
Right because `support/loops.py` runs the same iterations for any factor, with the remainder one by one.
"""

import math
from collections import Counter
from collections.abc import Callable

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_MOST_ITERATIONS = 6
_MOST_STATEMENTS = 240


def period(loop: ir.Loop, renews: Callable[[ir.Assign], bool]) -> int:
    carried = [carry for carry in loop.carries if isinstance(carry.symbol, ir.Buffer)]
    following = {carry.symbol: carry.following for carry in carried}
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
