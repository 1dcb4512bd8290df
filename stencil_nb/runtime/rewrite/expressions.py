"""Rewrite expressions. One with several operations is offered whole, and then an operation at a time.

A single operation is captured with stand-ins for its operands, as `operand_0 * operand_1`, so it can compile
even where an operand came from code that cannot.
"""

import ast
from collections.abc import Sequence

from stencil_nb.compile.capture.region import Region
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.rewrite.site_table import Operation, SiteTable
from stencil_nb.runtime.rewrite.templates import changed, fill, fill_expression, map_children

_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class ExpressionRewriter:
    def __init__(self, table: SiteTable, offers: bool) -> None:
        """Without `offers`, only loops and callees get hooks, for the sake of progress and of `auto`."""
        self.table = table
        self.offers = offers
        self.counters: frozenset[str] = frozenset()
        """The variables of the loops around the code at hand."""

    def site(
        self, statements: Sequence[ast.stmt], is_loop: bool = False, dead: frozenset[str] = frozenset()
    ) -> int:
        region = Region(self.table.filename, statements, is_loop, self.table.cell_names, dead)
        return self.table.add(Site(region, self.counters))

    def whole(self, node: ast.expr) -> ast.expr:
        """An expression that is not part of a simple statement."""
        if not self.offers or isinstance(node, ast.Name | ast.Constant):
            return self.as_written(node)
        text = "PLAIN if F.session.suspended else PARTS"
        return fill_expression(text, node, PLAIN=self.as_written(node), PARTS=self.expression(node))

    def expression(self, node: ast.expr, in_scope: bool = True) -> ast.expr:
        """`in_scope`: the frame can see the variables, which it cannot inside a comprehension."""
        if isinstance(node, ast.Name | ast.Constant):
            return node
        taken_apart = self._taken_apart(node, in_scope)
        if not (in_scope and isinstance(node, (*_OPERATIONS, ast.BoolOp, ast.IfExp, ast.ListComp))):
            return taken_apart
        if not any(isinstance(inner, _OPERATIONS) for inner in ast.walk(node) if inner is not node):
            return taken_apart
        text = "F.take() if F.try_expression(N) else PARTS"
        return fill_expression(text, node, N=self.site(fill("return E", node, E=node)), PARTS=taken_apart)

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
        return rewritten

    def _single(self, node: ast.expr, in_scope: bool) -> ast.expr:
        operands: list[ast.expr] = []
        # Python unpacks `*args` before it evaluates what follows.
        early = [*node.args, *node.keywords][:-1] if isinstance(node, ast.Call) else []
        unpacked = [argument.value for argument in early if isinstance(argument, ast.Starred)]

        def operand(child: ast.expr) -> ast.expr:
            if isinstance(child, ast.Attribute) and child is getattr(node, "func", None):  # The call counts.
                value = changed(child, value=self.expression(child.value, in_scope))
            else:
                value = self.expression(child, in_scope)
            operands.append(fill_expression("(*E,)", child, E=value) if child in unpacked else value)
            return fill_expression(f"operand_{len(operands) - 1}", child)

        symbolic = map_children(node, operand)
        operation = Operation.CALL if isinstance(node, ast.Call) else Operation.ARITHMETIC
        number = self.table.add_operation(operation, fill("return E", node, E=symbolic))
        if isinstance(node, ast.Call):
            symbolic.written_as = self.table.names[number] = ast.unparse(node.func)
        take = fill_expression("F.take()", node)
        return self.either(number, operands, map_children(node, lambda _: take), node)

    def either(self, number: int, operands: list[ast.expr], in_python: ast.expr, at: ast.AST) -> ast.expr:
        text = "F.take() if F.try_operation(N, OPERANDS) else F.finish(F.pending, PYTHON)"
        return fill_expression(text, at, N=number, OPERANDS=operands, PYTHON=in_python)

    def key(self, key: ast.expr, in_scope: bool = True) -> ast.expr:
        return fill_expression("F.key[K]", key, K=self.expression(key, in_scope))

    def load(self, container: ast.expr, key: ast.expr, at: ast.expr) -> ast.expr:
        number = self.table.add_operation(Operation.LOAD, fill("return operand_0[operand_1]", at))
        return self.either(number, [container, key], fill_expression("F.take()[F.take()]", at), at)

    def attribute(self, owner: ast.expr, at: ast.Attribute) -> ast.expr:
        number = self.table.add_attribute(at.attr, fill("pass", at))
        in_python = changed(at, value=fill_expression("F.take()", at), ctx=ast.Load())
        text = "F.take()() if F.try_property(N, OWNER) else F.finish(F.pending, PYTHON)"
        return fill_expression(text, at, N=number, OWNER=owner, PYTHON=in_python)

    def as_written(self, node: ast.expr, hook: str = "callee") -> ast.expr:
        """The expression as it is, except that each callee goes through one of the frame's hooks."""
        has_call = any(isinstance(inner, ast.Call) for inner in ast.walk(node))
        if not has_call or isinstance(node, ast.Lambda | ast.GeneratorExp):
            return node
        copied: ast.expr = map_children(node, lambda child: self.as_written(child, hook))
        if isinstance(copied, ast.Call):
            copied.func = fill_expression(f"F.{hook}(E)", copied.func, E=copied.func)
        return copied
