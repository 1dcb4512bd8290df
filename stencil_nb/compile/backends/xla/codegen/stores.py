"""Source for the statements that write arrays, in the pattern that the platform likes."""

import math
from collections.abc import Callable
from dataclasses import replace

from stencil_nb.compile.backends.printer import as_tuple
from stencil_nb.compile.backends.xla.codegen.expressions import Code, type_name
from stencil_nb.compile.backends.xla.codegen.indexing import Indexer, Run, axes_of, runs_of
from stencil_nb.compile.backends.xla.codegen.products import matrix_product
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.names import unmarked

REDUCERS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "bitwise_or": "any",
    "bitwise_and": "all",
}
_LONGEST_ARGUMENT = 50
_WORTH_THREADS = 1 << 15
"""In a smaller array, the masks of a select cost more than its threads and its single pass save."""


def target_shape(statement: ir.Statement) -> ir.Shape:
    """The box of the elements that a statement writes."""
    return statement.shape[: statement.kept] if isinstance(statement, ir.Reduce) else walk.shape_of(statement)


def sliced(target: ir.Access, shape: ir.Shape) -> list[Run] | None:
    """The target's runs, if it is a plain slice."""
    runs = runs_of(target, shape)
    is_plain = runs is not None and not any(run.period for run in runs)
    return runs if is_plain and sum(run.axis is not None for run in runs or ()) == len(shape) else None


def replaces_all(target: ir.Access, shape: ir.Shape) -> bool:
    return sliced(target, shape) is not None and math.prod(shape) == target.buffer.size


def is_bulk(target: ir.Access, shape: ir.Shape) -> bool:
    """Whether the target is a fixed slice that spans most of its array."""
    runs = sliced(target, shape)
    is_fixed = runs is not None and not any(run.first.terms for run in runs)
    return is_fixed and 3 * math.prod(run.reach for run in runs or ()) >= target.buffer.size


class Stores:
    """Each method gives source for a buffer's next value."""

    def __init__(self, code: Code) -> None:
        self._code, self._patterns = code, code.patterns

    def remarks(self) -> list[str]:
        """What the report should say of the statements so far."""
        return []

    def scalar(self, value: ir.Expr) -> str:
        return Indexer(self._code).value(value)

    def total(self, statement: ir.Reduce) -> str:
        return self._reduction(statement)

    def _reduction(self, statement: ir.Reduce) -> str:
        indexer = Indexer(self._code, statement.shape)
        if product := matrix_product(statement, indexer, self._code.droppable):
            return product
        value = indexer.filled(statement.value)
        options = f", axis={tuple(range(statement.kept, len(statement.shape)))}" if statement.kept else ""
        if statement.op in ("add", "multiply") and statement.result.dtype.kind != "f":
            options += f", dtype={type_name(statement.result.dtype)}"
        return f"jnp.{REDUCERS[statement.op]}({value}{options})"

    def write(self, statement: ir.Assign | ir.Reduce, merged: bool, is_fresh: bool) -> str:
        """A `merged` write is one that XLA should fuse with the write before it."""
        target, shape = walk.target_of(statement), target_shape(statement)
        assert target is not None
        runs, name = sliced(target, shape), self._code.name(target.buffer)
        indexer = Indexer(self._code, shape)
        if isinstance(statement, ir.Reduce):
            value = self._reduction(statement)
        elif self._selects(statement) and not replaces_all(target, shape):
            return self._selected(statement)
        else:
            value = indexer.filled(statement.value)
        if runs is None:
            value = self._short(target, value)
            return f"scatter({name}, {indexer.indices(target)}, {value}, unique={not target.is_indirect})"
        if replaces_all(target, shape):
            value = indexer.arranged(value, runs)
            return value if is_fresh else self._whole(target, value)
        value = indexer.arranged(self._short(target, value), runs)
        is_fixed = not any(run.first.terms for run in runs)
        if is_fixed and self._pattern(runs) == "scatter":
            key = indexer.key(runs, target.buffer)
            return self._whole(target, f"{self._code.values(target.buffer)}.at{key}.set({value})")
        if merged and is_fixed:
            return f"overlay({name}, {value}, {self._place(runs)})"
        if isinstance(statement, ir.Assign) and (
            self._reads_neighbours(statement) or _is_shortened(statement)
        ):
            # Fused with a write in place, these reads would each get a copy, or see the new values.
            value = f"lax.optimization_barrier({value})"
        return f"update({name}, {value}, {self._place(runs)})"

    def _pattern(self, runs: list[Run]) -> str:
        return self._patterns.stepped if _is_stepped(runs) else self._patterns.writes

    def _selects(self, statement: ir.Assign) -> bool:
        target, shape = statement.target, statement.shape
        if not is_bulk(target, shape):
            return False
        choice = self._pattern(sliced(target, shape) or [])
        return choice == "select" or (choice == "by_size" and target.buffer.size >= _WORTH_THREADS)

    def _reads_neighbours(self, statement: ir.Assign) -> bool:
        """Whether a statement reads other elements of the array that it writes."""
        target = statement.target
        return any(load.buffer is target.buffer and load != target for load in walk.loads(statement.value))

    def renews(self, statement: ir.Assign) -> bool:
        """Whether a statement makes its array's next value in another memory."""
        target, shape = statement.target, statement.shape
        return self._reads_neighbours(statement) and (replaces_all(target, shape) or self._selects(statement))

    def _selected(self, statement: ir.Assign) -> str:
        """One pass over the whole array, which XLA can share among threads."""
        code, buffer, runs = self._code, statement.target.buffer, sliced(statement.target, statement.shape)
        assert runs is not None
        name, dense = code.name(buffer), every_place(statement, runs)
        statement = dense or statement
        indexer, own = Indexer(self._code, statement.shape), statement.target

        def block(value: ir.Expr) -> str:
            return indexer.arranged(self._short(own, indexer.filled(value)), runs)

        def embedded(value: ir.Expr) -> str:
            return f"embed({block(value)}, {name}, {self._place(runs, steps=not dense)})"

        if own in walk.loads(statement.value):
            whole, scalars = ir.Access(buffer, ir.identity(len(buffer.shape))), Indexer(self._code)
            chosen = code.expression(
                self._widened(statement.value, {own: whole}, embedded),
                lambda part: self._code.values(buffer) if part is whole else scalars.element(part),
            )
        elif dense and _is_stepped(runs):
            chosen = embedded(statement.value)
        else:
            return f"overlay({name}, {block(statement.value)}, {self._place(runs)})"
        return f"choose({name}, {chosen}, {self._place(runs)}, count={tuple(run.count for run in runs)})"

    def _widened(
        self, value: ir.Expr, wide: dict[ir.Expr, ir.Expr], embedded: Callable[[ir.Expr], str]
    ) -> ir.Expr:
        """The value over the whole array, given that of its target, which is the first entry of `wide`.

        XLA works in place only if it sees that each old element is read for the same new one.
        """
        own = next(iter(wide))
        if value not in wide and isinstance(value, ir.Op) and own in walk.loads(value):
            wide[value] = replace(value, args=tuple(self._widened(arg, wide, embedded) for arg in value.args))
        elif value not in wide and axes_of(value):
            wide[value] = part = ir.Var("embedded", value.dtype)
            self._code.add(f"{self._code.name(part)} = {embedded(value)}")
        return wide.get(value, value)

    def _short(self, target: ir.Access, value: str) -> str:
        if len(unmarked(value)) <= _LONGEST_ARGUMENT:
            return value
        name = self._code.names.of((target.buffer, "part"), f"{self._code.name(target.buffer)}_part")
        self._code.add(f"{name} = {value}")
        return name

    def _whole(self, target: ir.Access, value: str) -> str:
        is_tracked = target.buffer in self._code.tracked
        return f"fill({self._code.name(target.buffer)}, {value})" if is_tracked else value

    def _place(self, runs: list[Run], steps: bool = True) -> str:
        at = f"at={as_tuple(Indexer(self._code).index(run.first) for run in runs)}"
        return f"{at}, step={tuple(run.step for run in runs)}" if steps and _is_stepped(runs) else at


def _is_shortened(statement: ir.Assign) -> bool:
    """Whether a statement is a masked write to a small slice. Fused with the write, the mask is costly."""
    target, value = statement.target, statement.value
    keeps_some = isinstance(value, ir.Op) and value.name == "where" and value.args[-1] == target
    return keeps_some and not is_bulk(target, statement.shape)


def _is_stepped(runs: list[Run]) -> bool:
    return any(run.step > 1 for run in runs)


def every_place(statement: ir.Assign, runs: list[Run]) -> ir.Assign | None:
    """A stepped write, computed for the places between its steps too, if its reads step as it does.

    That is more arithmetic, but contiguous, and several times as fast. The extra results are not chosen.
    """
    steps: dict[ir.Atom, int] = {ir.Axis(r.axis): r.step for r in runs if r.axis is not None and r.step > 1}
    if not steps:
        return statement
    parts = [e for e in walk.subexpressions(statement.value) if isinstance(e, ir.Access | ir.Position)]
    for part in parts:
        if isinstance(part, ir.Position) or part.is_indirect:
            return None
        for atom, coefficient in (term for index in part.indices for term in index.terms):
            if isinstance(atom, ir.Wrap) and axes_of(ir.Position(atom.index)):
                return None
            if isinstance(atom, ir.Axis) and coefficient % steps.get(atom, 1):
                return None

    def unstepped(index: ir.Index) -> ir.Index:
        return ir.Index(index.offset, tuple((atom, c // steps.get(atom, 1)) for atom, c in index.terms))

    def slowed(leaf: ir.Expr) -> ir.Expr:
        if not isinstance(leaf, ir.Access):
            return leaf
        return ir.Access(leaf.buffer, tuple(map(unstepped, leaf.indices)))

    shape = tuple((count - 1) * steps.get(ir.Axis(k), 1) + 1 for k, count in enumerate(statement.shape))
    target = slowed(statement.target)
    assert isinstance(target, ir.Access)
    return replace(statement, target=target, value=walk.rewrite(statement.value, slowed), shape=shape)
