"""Source for an access over a box: slices and rolls wherever they can say it, and else a gather or scatter.

A value has one axis for each of the box's. Where it does not vary, that axis has length one, or is left
out if it leads.
"""

import ast
from dataclasses import dataclass, replace
from typing import assert_never

from stencil_nb.compile.backends.mirrors import device_shape
from stencil_nb.compile.backends.printer import as_tuple
from stencil_nb.compile.backends.xla.codegen.expressions import Code
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.printing import signed_sum

_PRIMARIES = (ast.Name, ast.Call, ast.Subscript)


@dataclass(frozen=True)
class Run:
    """A regular section: evenly spaced places along one axis of a buffer, in ascending order."""

    first: ir.Index
    count: int = 1
    step: int = 1
    axis: int | None = None
    """The axis of the statement's box that moves through the section."""
    backwards: bool = False
    period: int | None = None
    """The length of the stretch that wraps round. The stretch starts at `origin`."""
    origin: int = 0

    @property
    def reach(self) -> int:
        return (self.count - 1) * self.step + 1


def axes_of(expr: ir.Expr) -> set[int]:
    parts = (part for part in walk.subexpressions(expr) if isinstance(part, ir.Access | ir.Position))
    return {atom.number for part in parts for atom in part.atoms() if isinstance(atom, ir.Axis)}


def runs_of(access: ir.Access, shape: ir.Shape) -> list[Run] | None:
    """One run for each axis of the array on the device, or None if slices cannot express the access."""
    runs = [run_of(access.indices[axis], shape) for axis in ir.memory_order(access.buffer)]
    found = [run for run in runs if run]
    axes = [run.axis for run in found if run.axis is not None]
    return found if len(found) == len(runs) and len(set(axes)) == len(axes) else None


def run_of(index: ir.Index, shape: ir.Shape) -> Run | None:
    moving = [term for term in index.terms if axes_of(ir.Position(ir.Index.of(term[0])))]
    rest = index - ir.Index(0, tuple(moving))
    match moving:
        case []:
            return Run(rest)
        case [(ir.Axis(axis), step)]:
            return Run(rest + min(step, 0) * (shape[axis] - 1), shape[axis], abs(step), axis, step < 0)
        case [(ir.Wrap(inner, period), 1)] if not rest.terms:
            run = run_of(inner, shape)
            if run and run.period is None and run.reach <= period:
                if not run.first.terms and run.first.offset % period + run.reach <= period:
                    return replace(run, first=rest + run.first.offset % period)
                return replace(run, period=period, origin=rest.offset)
    return None


def _slice(first: int, reach: int, step: int, length: int, backwards: bool = False) -> str:
    """As people write it: `1:-1`."""
    start, stop = (first + reach - 1, first - 1) if backwards else (first, first + reach)
    start_text = "" if start == (length - 1 if backwards else 0) else str(start)
    stop_text = "" if stop in (-1, length) else str(stop - length if stop > length / 2 else stop)
    return f"{start_text}:{stop_text}" + (f":{-step if backwards else step}" if step > 1 or backwards else "")


def _subscript(parts: list[str]) -> str:
    while parts and parts[-1] == ":":
        parts = parts[:-1]
    return f"[{', '.join(parts)}]" if parts else ""


class Indexer:
    def __init__(self, code: Code, shape: ir.Shape = ()) -> None:
        self._code, self._shape = code, shape
        self._roll = "roll" if code.patterns.rolls == "select" else "jnp.roll"

    def value(self, expr: ir.Expr) -> str:
        return self._code.expression(expr, self.element)

    def filled(self, expr: ir.Expr) -> str:
        """With the box's whole shape."""
        text, shape = self.value(expr), self._shape
        return text if len(axes_of(expr)) == len(shape) else f"jnp.broadcast_to({text}, {shape})"

    def index(self, index: ir.Index) -> str:
        return signed_sum([(self._atom(atom), c) for atom, c in index.terms], index.offset)

    def _atom(self, atom: ir.Atom) -> str:
        match atom:
            case ir.Axis(number):
                return f"iota({self._shape}, {number})"
            case ir.Wrap(index, period):
                return f"jnp.remainder({self.index(index)}, {period})"
            case ir.Lookup(source, period):
                return f"lookup({self.element(source)}, {period})"
            case ir.Var():
                return self._code.name(atom)
            case _:
                assert_never(atom)

    def indices(self, access: ir.Access) -> str:
        return as_tuple(self.index(access.indices[axis]) for axis in ir.memory_order(access.buffer))

    def element(self, access: ir.Access | ir.Position) -> str:
        if isinstance(access, ir.Position):
            index = access.index
            return f"({self.index(index)})" if index.terms else f"jnp.int64({index.offset})"
        name, runs = self._code.name(access.buffer), runs_of(access, self._shape)
        if runs is None:
            return f"gather({name}, {self.indices(access)})"
        text, whole, parts = name, self._code.values(access.buffer), []
        for number, (run, length) in enumerate(zip(runs, device_shape(access.buffer), strict=True)):
            first = run.first.offset
            if run.period:
                text += _subscript([":"] * number + [_slice(run.origin, run.period, 1, length)])
                shift = run.first * -1 if run.first.terms else ir.Index(_nearest(-first, run.period))
                roll, text = "jnp.roll" if shift.terms else self._roll, whole if text == name else text
                text, first, length = f"{roll}({text}, {self.index(shift)}, {number})", 0, run.period
            elif run.first.terms:
                text = f"window({text}, {number}, {self.index(run.first)}, {run.reach})"
                first, length = 0, run.reach
            sliced = _slice(first, run.reach, run.step, length, run.backwards)
            parts.append(str(first) if run.axis is None else sliced)
        text += _subscript(parts)
        text = whole if text == name else text
        axes = [run.axis for run in runs if run.axis is not None]
        if axes != sorted(axes):
            text += f".transpose{as_tuple(str(axes.index(axis)) for axis in sorted(axes))}"
        present = range(min(axes, default=len(self._shape)), len(self._shape))
        return text + _subscript([":" if axis in axes else "None" for axis in present])

    def arranged(self, text: str, runs: list[Run]) -> str:
        """A value over the whole box, as the block of the buffer that the runs span."""
        axes = [run.axis for run in runs if run.axis is not None]
        moves = f".transpose{as_tuple(map(str, axes))}" if axes != sorted(axes) else ""
        moves += _subscript(["None" if r.axis is None else "::-1" if r.backwards else ":" for r in runs])
        needs_brackets = moves and not isinstance(ast.parse(text, mode="eval").body, _PRIMARIES)
        return f"({text}){moves}" if needs_brackets else text + moves

    def key(self, runs: list[Run], buffer: ir.Buffer) -> str:
        """Runs that start at fixed places, as a subscript that keeps every axis."""
        pairs = zip(runs, device_shape(buffer), strict=True)
        return _subscript([_slice(run.first.offset, run.reach, run.step, length) for run, length in pairs])


def _nearest(shift: int, period: int) -> int:
    return (shift + period // 2) % period - period // 2
