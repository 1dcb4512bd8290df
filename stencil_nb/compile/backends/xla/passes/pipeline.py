"""The passes that rid a program of jumps and of shared memory, neither of which JAX has.

`rejoin_updates` comes first, because a JAX update reads old values by itself and needs no temporary.
"""

from dataclasses import replace

from stencil_nb.compile.backends.xla.passes import abort_flag
from stencil_nb.compile.backends.xla.passes.abort_flag import EFFORT, TICKET
from stencil_nb.compile.backends.xla.passes.aliasing import refresh_aliases, tracked_buffers
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.rejoin import rejoin_updates
from stencil_nb.compile.passes.pipeline import Pass

SERIAL = ir.Var("serial", ir.INT)
"""The identity of the memory that was allocated last."""


def xla_passes(pure: bool = False) -> list[Pass]:
    """A `pure` function is for JAX's transformations: it only returns values, and never calls the host."""
    stoppable = Pass(abort_flag.make_stoppable, makes=("host_allows", TICKET, EFFORT))
    return [
        Pass(rejoin_updates),
        Pass(abort_flag.flag_checks) if pure else stoppable,
        Pass(number_memories, makes=(SERIAL,)),
        Pass(refresh_aliases, (pure,), makes=(ir.Refresh,)),
        Pass(choose_outputs, (pure,)),
    ]


def number_memories(program: ir.Program) -> ir.Program:
    """Give each allocation of a tracked buffer an identity.

        allocate t      ->      serial = serial + 1; allocate t

    Right because the count only rises during a launch, and the user's arrays have negative identities.
    """
    tracked = tracked_buffers(program.body)
    count = ir.Let(SERIAL, ir.Op("add", (SERIAL, ir.Const(1, ir.INT)), ir.INT))
    return walk.expand(
        program, lambda s: (count, s) if isinstance(s, ir.Allocate) and s.buffer in tracked else (s,)
    )


def choose_outputs(program: ir.Program, pure: bool) -> ir.Program:
    """Add the outermost loop's counter to the outputs or, for a pure function, drop the tracked buffers.

    Needs: `refresh_aliases`, which adds tracked outputs for the host to choose the newest from.
    Right because a pure function has no host to do so, and returns only values of its own.
    """
    if pure:
        tracked = tracked_buffers(program.body)
        return replace(program, outputs=tuple(s for s in program.outputs if s not in tracked))
    if loop := program.loop:  # The host needs to know how far the loop has come.
        return replace(program, outputs=(*program.outputs, loop.counter))
    return program
