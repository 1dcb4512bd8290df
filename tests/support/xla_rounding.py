"""Tell whether a run on JAX did anything that is not held to NumPy's last place."""

import contextlib
from unittest import mock

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import is_rounded_differently
from stencil_nb.runtime.session.targets import Options


def is_approximate(program):
    """Whether it holds a sum, a transcendental function or a complex product. XLA has its own of each."""
    statements = list(walk.statements(program.body))
    totals = (s.value for s in statements if isinstance(s, ir.Reduce) and s.op in ("add", "multiply"))
    parts = walk.subexpressions(*(operand for s in statements for operand in walk.operands(s)))
    return any(total.dtype.kind in "fc" for total in totals) or any(map(is_rounded_differently, parts))


@contextlib.contextmanager
def approximate_programs(target):
    """A list that gathers those which XLA runs meanwhile."""
    found = []
    if not target.startswith("jax"):
        yield found
        return
    from stencil_nb.compile.backends.xla.run.executable import Executable

    start, is_exact = Executable.start, Options(target).is_exact

    def watched(executable, *args, **keywords):
        if not is_exact or is_approximate(executable.function.program):
            found.append(executable.function.program)
        return start(executable, *args, **keywords)

    with mock.patch.object(Executable, "start", watched):
        yield found
