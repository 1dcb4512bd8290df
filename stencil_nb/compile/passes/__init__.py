"""The passes that every target runs, in order. Each is a pure function from a program to a program.

Capture emits one statement for each NumPy operation, with a temporary for every result. These passes turn
index loops into array statements, merge the temporaries into expressions, and leave statements whose elements
can be computed in any order. The passes in `instrument/` add what the host watches. Those in `lowering/`
serve only some targets, which list the ones that they use.

To add a pass:

1. Write a module here. Its docstring gives code before and after, "Needs:" and "Right because".
   `walk.expand` replaces statements, and `walk.map_blocks` whole blocks. `self_overlap.py` is a short model.
2. Keep every value to the last bit, and keep every `Check`. An operation that goes takes its floating-point
   flags with it, so remove none if `program.keeps_unused_work` is set. Stay within `ir/growth.py`.
3. Put `Pass(function)` into `OPTIMISATIONS`, or into a target's `pipeline`. Most belong after
   `inline_temporaries`, where index loops are gone and expressions are whole, and before
   `separate_self_overlap`, whose result the schedulers rely on. `--show ir:function` then prints the program
   after it, and the tests run `ir/verify.py` on every program that it makes.
4. Add `tests/passes/test_<module>.py`, with listings before and after, and a case where it must not fire.
   The helpers are in `tests/support/passes.py`. Then run `make test-fast`, `tests/runtime/test_warnings.py`
   and `tests/fuzz.py`, which compare whole programs and their errors with NumPy's.
"""

from collections.abc import Container

from stencil_nb.compile.ir.nodes import Var
from stencil_nb.compile.passes.axis_order import order_axes
from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.passes.defer_stores import defer_stores
from stencil_nb.compile.passes.inline_scalars import inline_scalars
from stencil_nb.compile.passes.inline_temporaries import inline_temporaries
from stencil_nb.compile.passes.instrument.error_signs import (
    check_integers,
    keep_unused_work,
    tally_integer_errors,
)
from stencil_nb.compile.passes.instrument.hoist_checks import hoist_checks
from stencil_nb.compile.passes.instrument.temporaries import measure_temporaries
from stencil_nb.compile.passes.loops_to_arrays import loops_to_arrays
from stencil_nb.compile.passes.pipeline import Pass
from stencil_nb.compile.passes.rename_temporaries import rename_temporaries
from stencil_nb.compile.passes.self_overlap import separate_self_overlap
from stencil_nb.compile.passes.shorten import shorten_selections
from stencil_nb.compile.passes.view_copies import require_cheap_view_copies

OPTIMISATIONS = (
    Pass(eliminate_dead_code),
    Pass(loops_to_arrays),
    Pass(eliminate_dead_code),
    Pass(rename_temporaries),
    Pass(eliminate_dead_code),
    Pass(inline_temporaries),
    Pass(eliminate_dead_code),
    Pass(require_cheap_view_copies),
    Pass(shorten_selections),
    Pass(eliminate_dead_code),
    Pass(inline_scalars),
    Pass(order_axes),
    Pass(separate_self_overlap),
    Pass(defer_stores),
)
"""They raise Decline where the result would pass the bound in `ir/growth.py`."""


def common_passes(numpy_scalars: Container[Var], keeps_unused_work: bool = False) -> list[Pass]:
    """The optimisations, between the passes that let the host see failed checks and NumPy's warnings."""
    return [
        Pass(measure_temporaries),
        Pass(hoist_checks),
        *([Pass(keep_unused_work)] if keeps_unused_work else []),
        Pass(check_integers, (numpy_scalars,)),
        *OPTIMISATIONS,
        Pass(tally_integer_errors),
    ]
