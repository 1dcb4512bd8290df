"""Note how much memory NumPy's own temporaries take at once. A target may use as much for ends of its own.

    err = np.abs(a - b).max()           two arrays: the difference, and its absolute value
    c = 0.5 * (a + b + d)               one: an operator writes over an operand that has no name

Needs: a program as it was captured, with a temporary for each operation.
Right because no statement changes.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.printing import INFIX
from stencil_nb.system.pacing import give_way

_OPERATORS = {*INFIX, "square", "negative", "power"}


def measure_temporaries(program: ir.Program) -> ir.Program:
    statements = walk.statements(program.body)
    private = walk.allocated(program.body).difference(program.outputs, walk.moved_symbols(program.body))
    last_read: dict[ir.Symbol, int] = {}
    for k, statement in enumerate(statements):
        give_way()
        last_read |= dict.fromkeys(walk.reads(statement), k)
    live: set[ir.Buffer] = set()
    held = most = 0
    for k, statement in enumerate(statements):
        give_way()
        dying = [buffer for buffer in live.intersection(walk.reads(statement)) if last_read[buffer] == k]
        target, reused = walk.target_of(statement), 0
        if target and (made := target.buffer) in private and made not in live and made in last_read:
            live.add(made)
            held += made.nbytes
            value = statement.value if isinstance(statement, ir.Assign) else None
            if isinstance(value, ir.Op) and value.name in _OPERATORS:
                reused = made.nbytes * any(b.name == ir.UNNAMED and b.nbytes == made.nbytes for b in dying)
        most = max(most, held - reused)
        held -= sum(buffer.nbytes for buffer in dying)
        live.difference_update(dying)
    return replace(program, temporary_bytes=most)
