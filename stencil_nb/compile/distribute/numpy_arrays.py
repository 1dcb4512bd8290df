"""The arrays of a script that stay NumPy's beside its distributed ones, and so are whole on every rank.

V = U @ U; T += V[0, 0]         U is the script's NumPy array, so it expects V to be one too
"""

from collections.abc import Callable

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.routines import SparseProduct


def products_of(
    numpy_inputs: set[ir.Buffer], program: ir.Program, memory: Callable[[ir.Buffer], ir.Buffer]
) -> set[ir.Buffer]:
    """The memories that are computed by products of those inputs alone."""
    if not (numpy_inputs and (calls := walk.calls(program.body))):
        return set()
    flows = [(call.result, call.buffers[1:]) for call in calls]
    for statement in walk.statements(program.body):
        if target := walk.target_of(statement):
            loads = walk.loads(*walk.operands(statement))
            flows.append((target.buffer, tuple(load.buffer for load in loads if _moves(load))))

    def computed_from(memories: set[ir.Buffer]) -> set[ir.Buffer]:
        reached = {memory(to) for to, sources in flows if memories & set(map(memory, sources))}
        new = reached - numpy_inputs - memories
        return computed_from(memories | new) if new else memories

    of_matrices = {memory(call.result) for call in calls if _has_distributed_matrix(call)}
    distributed = set(map(memory, program.sharded)) | (of_matrices - numpy_inputs)
    own = computed_from(numpy_inputs) - computed_from(distributed)
    products = (call.result for call in calls if own.issuperset(map(memory, call.buffers)))
    return computed_from(set(map(memory, products))) & own


def _moves(access: ir.Access) -> bool:
    return any(isinstance(atom, ir.Axis) for atom in access.atoms())


def _has_distributed_matrix(call: ir.Call) -> bool:
    return isinstance(call.routine.meaning, SparseProduct) and call.routine.meaning.is_distributed
