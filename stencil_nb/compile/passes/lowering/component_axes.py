"""An analysis for `split_components.py`: which short axes count components, and are no part of the grid.

An axis does if the program takes its planes one by one, as `f[0] + f[1] + f[2]` does, or if it is the
innermost and very short. So does each axis that a statement goes along together with such an axis: that of
`g`, in `g = 2 * f`. But if a statement shifts one of those, as `g[1:] - g[:-1]` does, they are a thin grid's.

Needs: nothing.
Right because the answer only steers a pass that is right for any axes.
"""

import math
from collections import defaultdict

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.system.pacing import give_way

MOST_COMPONENTS = 27
_LEAST_PLANE = 128
"""In elements. Starting a statement for each component costs more than it gains on a smaller plane."""

_SHORTEST_ROW = 4
"""A loop along an innermost axis this short cannot use vectors."""

Axes = dict[ir.Buffer, list[int]]
_BufferAxis = tuple[ir.Buffer, int]


def component_axes(block: ir.Block) -> Axes:
    picked: defaultdict[_BufferAxis, set[int]] = defaultdict(set)
    together: defaultdict[_BufferAxis, set[_BufferAxis]] = defaultdict(set)
    shifted: set[_BufferAxis] = set()
    for statement in walk.statements(block):
        size = math.prod(walk.shape_of(statement))
        shifted.update(_counting_points(statement))
        if size < _LEAST_PLANE:
            continue
        give_way()
        along: defaultdict[ir.Atom, dict[_BufferAxis, ir.Index]] = defaultdict(dict)
        for access in walk.accesses(statement):
            for axis in _short_axes(access.buffer):
                place, index = (access.buffer, axis), access.indices[axis]
                if not index.terms and 4 * MOST_COMPONENTS * size > access.buffer.size:
                    picked[place].add(index.offset)
                for atom, _ in index.terms:
                    other = along[atom].setdefault(place, index)
                    if isinstance(atom, ir.Wrap) or (other != index and other.terms == index.terms):
                        shifted.add(place)
        if isinstance(statement, ir.Assign) and statement.shape[1:] and statement.shape[-1] <= _SHORTEST_ROW:
            for buffer, axis in along.get(ir.Axis(len(statement.shape) - 1), ()):
                picked[buffer, axis].update(range(buffer.shape[axis]))
        for places in along.values():
            for place in places:
                together[place].update(places)
    found: set[_BufferAxis] = set()
    for (buffer, axis), planes in picked.items():
        if len(planes) == buffer.shape[axis] and (buffer, axis) not in found:
            family = [(buffer, axis)]
            for place in family:
                family += together[place].difference(family)
            found.update(family if shifted.isdisjoint(family) else ())
    axes: Axes = {}
    for buffer, axis in sorted(found, key=lambda place: place[1]):
        axes.setdefault(buffer, []).append(axis)
    return {b: own for b, own in axes.items() if b.size >= _LEAST_PLANE * math.prod(b.shape[k] for k in own)}


def _counting_points(statement: ir.Statement) -> list[_BufferAxis]:
    """The axes that go with a scatter's index arrays. Their arrays stay whole, as the scatter does."""
    target = walk.target_of(statement)
    lookups = (atom for atom in (target.atoms() if target else ()) if isinstance(atom, ir.Lookup))
    driving = {index for lookup in lookups for index in lookup.source.indices if index.terms}
    accesses = walk.accesses(statement) if driving else ()
    return [(a.buffer, axis) for a in accesses for axis, index in enumerate(a.indices) if index in driving]


def _short_axes(buffer: ir.Buffer) -> list[int]:
    most = min(MOST_COMPONENTS, buffer.size // _LEAST_PLANE)
    return [axis for axis, length in enumerate(buffer.shape) if 1 < length <= most]
