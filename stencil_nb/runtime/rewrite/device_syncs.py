"""Rewrite statements for a target that keeps arrays on a device. `host/escape.py` gives the rule.

Each statement that Python runs either is known not to reach an array, or has `F.sync_to_host()` before it.
"""

import ast
from typing import Any

from stencil_nb.runtime.dispatch.syntax import is_docstring, is_output
from stencil_nb.runtime.rewrite.site_table import Detail, SiteTable
from stencil_nb.runtime.rewrite.statements import Rewriter
from stencil_nb.runtime.rewrite.templates import changed, map_children

_NEEDS_NO_SYNC = (ast.Global, ast.Nonlocal, ast.Pass, ast.Try, ast.TryStar, ast.If, ast.For, ast.While)
"""These run nothing themselves, or have their syncs in their heads."""


def _is_name(node: ast.expr) -> bool:
    return isinstance(node, ast.Name | ast.Constant)


def _is_names(node: ast.expr) -> bool:
    return _is_name(node) or (isinstance(node, ast.Tuple) and all(map(_is_name, node.elts)))


def _is_bare_call(node: ast.expr | None) -> bool:
    """A call whose callee and arguments take no computing, so that only the callee can reach an array."""
    match node:
        case ast.Call(ast.Name() | ast.Attribute(ast.Name()), args, keywords):
            return all(map(_is_name, args)) and all(k.arg and _is_name(k.value) for k in keywords)
    return False


class SyncingRewriter(Rewriter):
    def function_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return self.fill("try: BODY\nfinally: F.sync_on_return()", body[0], BODY=super().function_body(body))

    def whole(self, node: ast.expr) -> ast.expr:
        on_device = self._on_device(node, self.expression(node), plain=self.as_written(node))
        return self.fill_expression("F.sync_if_array(E)", node, E=on_device)

    def iterated(self, node: ast.For) -> ast.expr:
        """`escape.sync_for_items` decides what the loop's items need."""
        return self._on_device(node.iter, self.expression(node.iter))

    def _on_device(
        self, node: ast.expr, in_parts: ast.expr, exact: bool = False, plain: ast.expr | None = None
    ) -> ast.expr:
        if _is_name(node):
            return node
        number = self.site(self.fill("return E", node, E=node))
        text = "F.take() if F.try_on_device(N, EXACT) else PLAIN if F.runs_as_written else PARTS"
        return self.fill_expression(text, node, N=number, EXACT=exact, PLAIN=plain or node, PARTS=in_parts)

    def _printed(self, node: ast.expr) -> ast.expr:
        """Formatting is left to Python, and each value in it is offered."""
        match node:
            case ast.Constant():
                return node
            case ast.JoinedStr() | ast.FormattedValue() | ast.Tuple() if not any(
                isinstance(part, ast.Starred) for part in getattr(node, "elts", ())
            ):
                formatted: ast.expr = map_children(node, self._printed)
                return formatted
            case ast.BinOp(ast.Constant(str()), ast.Mod(), right):
                return changed(node, right=self._printed(right))
            case ast.Call(ast.Attribute(ast.Constant(str()), "format")):
                return changed(map_children(node, self._printed), func=node.func)
        on_device = self._on_device(node, self.as_written(node, "exempt_callee"), exact=True)
        return self.fill_expression("F.sync_if_array(E)", node, E=on_device)

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Expr(ast.Call(callee) as call) if is_output(node):
                if isinstance(callee, ast.Attribute):
                    owner = self._on_device(callee.value, self.as_written(callee.value, "exempt_callee"))
                    callee = changed(callee, value=owner)
                printed = map_children(changed(call, func=None), self._printed)
                printed.func = self.fill_expression("F.output_callee(E)", callee, E=callee)
                return [changed(node, value=printed)]
            case ast.With():
                rewritten: Any = super()._statement(node)[0]
                body = self.fill("try: BODY\nfinally: F.sync_to_host()", node, BODY=rewritten.body)
                return [*self.fill("F.sync_to_host()", node), changed(rewritten, body=body)]
        is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
        if is_future or is_docstring(node) or self._is_offered(node) or isinstance(node, _NEEDS_NO_SYNC):
            return super()._statement(node)
        return self.fill("F.sync_to_host()", node) + super()._statement(node)

    def _in_parts(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Expr(value) | ast.Return(value) if _is_bare_call(value):
                return [*self._before_callee(value), changed(node, value=self._keeping_device_data(value))]
            case ast.Assign([target], value) if _is_names(target) and _is_bare_call(value):
                call = self._keeping_device_data(value)
                if not _is_name(target):
                    call = self.fill_expression("F.sync_before_unpacking(E)", value, E=call)
                return [*self._before_callee(value), changed(node, value=call)]
        return [*self.fill("F.sync_to_host()", node), *super()._in_parts(node)]

    def _before_callee(self, call: Any) -> list[ast.stmt]:
        callee = call.func
        if not isinstance(callee, ast.Attribute):
            return []
        return self.fill("F.sync_before_getattr(OWNER, NAME)", callee, OWNER=callee.value, NAME=callee.attr)

    def _keeping_device_data(self, call: Any) -> ast.expr:
        rewritten = self.expression(call)
        self.table.keeps_device_data.add(max(self.table.operations))
        return rewritten


def rewriter(table: SiteTable, detail: Detail, syncs: bool) -> Rewriter:
    return (SyncingRewriter if syncs and detail is Detail.OPERATIONS else Rewriter)(table, detail)
