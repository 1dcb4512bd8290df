"""Tables: small arrays of integers or booleans that the region only reads, such as a lattice's directions.

The host reads an element of a table with the guards, so the element is a host value, as an item of a list is.
It can then decide a shift, a slice or a branch. Where it is only a factor, it is passed to the kernel:

    for q in range(9): np.roll(f[q], east[q])      ->      ... f[3, (i0 - 1) % 64] ...    while east[3] is 1

That is done in unrolled loops, and where a table is unpacked or is an index.
A temporary that is made of tables by plain arithmetic, as `-directions[q]` is, counts as a table too.

Right because no statement of the region writes the table's buffer, under any name. Capture learns that only
at its end, and starts again without the table if it was wrong. Tables of floats stay in memory: their
elements decide no structure, and a kernel loads each once.
"""

from collections import Counter

import numpy as np

from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.environment import Restart
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import MAX_TABLE, Array
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_ARITHMETIC = ("add", "subtract", "multiply", "negative", "absolute", "less", "greater", "equal", "not_equal")
"""On integers, these ufuncs neither warn nor raise."""


def is_table(array: object) -> bool:
    """All its memory has to be small too: a device hands such memory back before the guards run."""
    if type(array) is not np.ndarray:
        return False
    owner = array if array.base is None else array.base
    is_own = type(owner) is np.ndarray and owner.flags.owndata and owner.dtype == array.dtype
    return is_own and array.dtype.kind in "iub" and max(array.size, owner.size) <= MAX_TABLE


def element(b: Builder, access: ir.Access) -> HostValue | None:
    """The element as a host value, if it is at a fixed place in a table."""
    buffer = access.buffer
    if buffer.dtype.kind not in "iub" or b.has_no_host:
        return None
    if buffer.size <= MAX_TABLE:
        access = ir.Access(buffer, tuple(_looked_up(b, index) for index in access.indices))
    if any(index.terms for index in access.indices):
        return None
    if buffer in b.env.inputs:
        known = None if b.stores[buffer] else _of_an_input(b, access)
    elif b.stores[buffer] == 1 and buffer in b.formulas and b.env.facts.folds_temporaries:
        known = _computed(b, walk.reindex(b.formulas[buffer], access.indices))
    else:
        return None
    if known:
        b.tables.add(buffer)
    return known


def _looked_up(b: Builder, index: ir.Index) -> ir.Index:
    """An index that another table gives, as in `opposite[inflow]`, is assumed."""
    match index.terms:
        case ((ir.Lookup(source, length), 1),) if (known := element(b, source)) and not known.varying:
            if -length <= (number := b.guards.assume(int, known)) < length:
                return ir.Index(index.offset + number % length)
    return index


def numbers(b: Builder, array: Array) -> list[int] | None:
    """The elements of a table with one axis, assumed from now on. None if any is expected to vary."""
    elements = [element(b, b.access(array).substitute((ir.Index(k),))) for k in range(array.shape[0])]
    steady = [known for known in elements if known and not known.varying]
    return [b.guards.assume(int, known) for known in steady] if len(steady) == len(elements) else None


def is_never_written(b: Builder, buffer: ir.Buffer) -> bool:
    """Of an input of any size. If so, capture relies on that from now on."""
    arrays = b.env.arrays_on(buffer)
    if (
        not arrays
        or b.has_no_host
        or any(id(known.value) in b.env.facts.changed_tables for known, _ in arrays)
    ):
        return False
    b.tables.add(buffer)
    return True


def require_unchanged(b: Builder, body: ir.Block) -> None:
    """Start again if the region has turned out to write a table, or to pass it on under another name."""
    if not b.tables:
        return
    writes = Counter(symbol for statement in walk.statements(body) for symbol in walk.writes(statement))
    moved, facts = walk.moved_symbols(body), b.env.facts
    # A temporary is allocated and filled.
    changed = [table for table in b.tables if table in moved or writes[table] > 2 * (table in b.formulas)]
    for buffer in changed:
        facts.changed_tables.update(id(known.value) for known, _ in b.env.arrays_on(buffer))
        facts.folds_temporaries &= buffer in b.env.inputs
    if changed:
        raise Restart


def _of_an_input(b: Builder, access: ir.Access) -> HostValue | None:
    for known, array in b.env.arrays_on(access.buffer):
        if id(known.value) in b.env.facts.changed_tables or not is_table(known.value):
            return None
        if (place := _place_in(array, access)) is not None and b.guards.assume(is_table, known):
            b.guards.apply(np.ndarray.tobytes, known)  # By this the host sees another thread's change.
            label = "_".join(map(str, (b.env.labels[known.entry], *place)))
            return b.env.integer(b.guards.apply(_item, known, *map(b.guards.constant, place)), label)
    return None


def _item(table: np.ndarray, *place: int) -> object:
    return table[place]


def _place_in(array: Array, access: ir.Access) -> tuple[int, ...] | None:
    """The array's own indices of an element of its buffer."""
    if array.shape == array.buffer.shape and array.access.indices == ir.identity(len(array.shape)):
        return tuple(index.offset for index in access.indices)
    places = np.ndindex(array.shape)
    return next((p for p in places if array.access.substitute(tuple(map(ir.Index, p))) == access), None)


def _computed(b: Builder, value: ir.Expr) -> HostValue | None:
    if isinstance(value, ir.Access):
        return element(b, value)
    if isinstance(value, ir.Const):
        return b.guards.constant(value.dtype.type(value.value))
    if isinstance(value, ir.Var):
        entries = (entry for entry, variable in b.parameters.items() if variable is value)
        return next((HostValue(b.guards, entry) for entry in entries), None)
    if not (isinstance(value, ir.Op) and value.name in _ARITHMETIC):
        return None
    operands = [known for argument in value.args if (known := _computed(b, argument))]
    return b.guards.apply(getattr(np, value.name), *operands) if len(operands) == len(value.args) else None
