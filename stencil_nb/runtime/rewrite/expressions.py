"""Rewrite expressions. One with several operations is offered whole, and then an operation at a time.

A single operation is captured with stand-ins for its operands, as `operand_0 * operand_1`, so it can compile
even where an operand came from code that cannot.
"""

import ast
from collections.abc import Sequence
from typing import Any

from stencil_nb.compile.capture.region import Region
from stencil_nb.compile.capture.state.source import nodes_of
from stencil_nb.runtime.rewrite.site_table import Detail, Operation, SiteTable
from stencil_nb.runtime.rewrite.templates import PLACEHOLDER, changed, fill, fill_expression, map_children

_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call)
_CONSUMERS = {"list", "tuple", "dict", "set", "sorted", "sum", "min", "max", "fromiter", "extend"}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class ExpressionRewriter:
    def __init__(self, table: SiteTable, detail: Detail) -> None:
        self.table, self.detail = table, detail
        # The frame is a constant of a cell's code, so that it needs no name in the user's namespace.
        self._frame = {"F": PLACEHOLDER} if table.cell_names is None else {}
        self.counters: frozenset[str] = frozenset()
        """The variables of the loops around the code at hand."""
        self._consumed: set[ast.expr] = set()
        """The generator expressions that a call goes through at once."""

    def fill(self, text: str, at: Any, **parts: Any) -> list[ast.stmt]:
        return fill(text, at, **parts, **self._frame)

    def fill_expression(self, text: str, at: ast.AST, **parts: Any) -> ast.expr:
        return fill_expression(text, at, **parts, **self._frame)

    def site(
        self, statements: Sequence[ast.stmt], is_loop: bool = False, dead: frozenset[str] = frozenset()
    ) -> int:
        region = Region(self.table.filename, statements, is_loop, self.table.cell_names, dead)
        return self.table.number_of(region, self.counters)

    def whole(self, node: ast.expr) -> ast.expr:
        """An expression that is not part of a simple statement."""
        if self.detail < Detail.OPERATIONS or isinstance(node, ast.Name | ast.Constant):
            return self.as_written(node)
        text = "PLAIN if F.session.suspended else PARTS"
        return self.fill_expression(text, node, PLAIN=self.as_written(node), PARTS=self.expression(node))

    def expression(self, node: ast.expr, in_scope: bool = True) -> ast.expr:
        """`in_scope`: the frame can see the variables, which it cannot inside a comprehension."""
        if isinstance(node, ast.Name | ast.Constant):
            return node
        taken_apart = self._taken_apart(node, in_scope)
        if not (in_scope and isinstance(node, (*_OPERATIONS, ast.BoolOp, ast.IfExp, ast.ListComp))):
            return taken_apart
        if not any(isinstance(inner, _OPERATIONS) for inner in nodes_of(node)[1:]):
            return taken_apart
        text = "F.take() if F.try_expression(N) else PARTS"
        return self.fill_expression(
            text, node, N=self.site(self.fill("return E", node, E=node)), PARTS=taken_apart
        )

    def _taken_apart(self, node: ast.expr, in_scope: bool) -> ast.expr:
        match node:
            case ast.Subscript(container, key, ast.Load()):
                return self.load(self.expression(container, in_scope), self.key(key, in_scope), node)
            case ast.UnaryOp(ast.Not()) | ast.Compare(_, [ast.Is() | ast.IsNot()]):
                pass  # These give no array.
            case ast.UnaryOp(_, ast.Constant()):
                pass
            case ast.BinOp() | ast.UnaryOp() | ast.Compare(_, [_]) | ast.Call():
                return self._single(node, in_scope)
            case ast.Attribute(owner, _, ast.Load()):
                return self.attribute(self.expression(owner, in_scope), node)
            case ast.Lambda():
                return node
            case ast.JoinedStr():
                return self.as_written(node, "exempt_callee")
        in_scope &= not isinstance(node, _COMPREHENSIONS)
        rewritten: ast.expr = map_children(node, lambda child: self.expression(child, in_scope))
        return self._with_plain_form(node, rewritten)

    def _note_consumed(self, node: ast.expr) -> None:
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), [ast.GeneratorExp() as items, *_]):
                self._consumed |= {items} if name in _CONSUMERS else set()

    def _is_lazy(self, node: ast.expr) -> bool:
        return isinstance(node, ast.GeneratorExp) and node not in self._consumed

    def _with_plain_form(self, node: ast.expr, hooked: Any) -> ast.expr:
        """A comprehension keeps its expressions as they were written too, as a loop keeps its body."""
        if not isinstance(node, _COMPREHENSIONS) or node.generators[0].is_async:
            assert isinstance(hooked, ast.expr)
            return hooked
        number = self.site(self.fill("pass", node))

        def either(plain: ast.expr, with_hooks: ast.expr) -> ast.expr:
            text = "PLAIN if F.are_plain[N] else HOOKED"
            is_same = plain is with_hooks
            return (
                plain
                if is_same
                else self.fill_expression(text, plain, N=number, PLAIN=plain, HOOKED=with_hooks)
            )

        for name in ("key", "value") if isinstance(node, ast.DictComp) else ("elt",):
            setattr(hooked, name, either(getattr(node, name), getattr(hooked, name)))
        for plain, clause in zip(node.generators, hooked.generators, strict=True):
            clause.ifs = list(map(either, plain.ifs, clause.ifs))
        first = hooked.generators[0]
        first.iter = self.fill_expression(
            "F.items(N, ITEMS, LAZY)",
            first.iter,
            N=number,
            ITEMS=first.iter,
            LAZY=self._is_lazy(node),
        )
        assert isinstance(hooked, ast.expr)
        return hooked

    def _single(self, node: ast.expr, in_scope: bool) -> ast.expr:
        operands: list[ast.expr] = []
        self._note_consumed(node)
        # Python unpacks `*args` before it evaluates what follows.
        early = [*node.args, *node.keywords][:-1] if isinstance(node, ast.Call) else []
        unpacked = [argument.value for argument in early if isinstance(argument, ast.Starred)]

        def operand(child: ast.expr) -> ast.expr:
            if isinstance(child, ast.Attribute) and child is getattr(node, "func", None):  # The call counts.
                value = changed(child, value=self.expression(child.value, in_scope))
            else:
                value = self.expression(child, in_scope)
            operands.append(self.fill_expression("(*E,)", child, E=value) if child in unpacked else value)
            return self.fill_expression(f"operand_{len(operands) - 1}", child)

        symbolic = map_children(node, operand)
        operation = Operation.CALL if isinstance(node, ast.Call) else Operation.ARITHMETIC
        number = self.table.add_operation(operation, self.fill("return E", node, E=symbolic))
        if isinstance(node, ast.Call):
            symbolic.written_as = self.table.names[number] = ast.unparse(node.func)
        take = self.fill_expression("F.take()", node)
        return self.either(number, operands, map_children(node, lambda _: take), node)

    def either(self, number: int, operands: list[ast.expr], in_python: ast.expr, at: ast.AST) -> ast.expr:
        text = "F.take() if F.try_operation(N, OPERANDS) else F.finish(F.pending, PYTHON)"
        return self.fill_expression(text, at, N=number, OPERANDS=operands, PYTHON=in_python)

    def key(self, key: ast.expr, in_scope: bool = True) -> ast.expr:
        return self.fill_expression("F.key[K]", key, K=self.expression(key, in_scope))

    def load(self, container: ast.expr, key: ast.expr, at: ast.expr) -> ast.expr:
        number = self.table.add_operation(Operation.LOAD, self.fill("return operand_0[operand_1]", at))
        return self.either(number, [container, key], self.fill_expression("F.take()[F.take()]", at), at)

    def attribute(self, owner: ast.expr, at: ast.Attribute) -> ast.expr:
        number = self.table.add_attribute(at.attr, self.fill("pass", at))
        in_python = changed(at, value=self.fill_expression("F.take()", at), ctx=ast.Load())
        text = "F.take()() if F.try_property(N, OWNER) else F.finish(F.pending, PYTHON)"
        return self.fill_expression(text, at, N=number, OWNER=owner, PYTHON=in_python)

    def as_written(self, node: ast.expr, hook: str = "callee") -> ast.expr:
        """The expression as it is, except that each callee goes through one of the frame's hooks."""
        has_call = ast.Call in map(type, nodes_of(node))
        if not has_call or isinstance(node, ast.Lambda) or self._is_lazy(node):
            return node
        self._note_consumed(node)
        copied: ast.expr = map_children(node, lambda child: self.as_written(child, hook))
        if isinstance(copied, ast.Call):
            copied.func = self.fill_expression(f"F.{hook}(E)", copied.func, E=copied.func)
        return self._with_plain_form(node, copied)
