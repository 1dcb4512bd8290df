"""Build syntax trees from text, and copy them with changes.

A template's text is always our own. The user's names enter as trees, and every name that a template leaves in
the code is made one that no source can spell, so the two never meet.
"""

import ast
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

_Builder = Callable[[dict[str, Any], dict[str, Any]], Any]
"""Makes a part of a template, from a location and the parts."""


def private(name: str) -> str:
    """What a template's name is called in the code."""
    return f"<{name}>"


PLACEHOLDER: Any = frozenset({frozenset()})
"""Stands for an object of ours until the tree is compiled. No source text compiles to this constant."""


def with_placeholder_as(value: object, code: types.CodeType) -> types.CodeType:
    def replaced(constant: object) -> object:
        if isinstance(constant, types.CodeType):
            return with_placeholder_as(value, constant)
        return value if type(constant) is frozenset and constant == PLACEHOLDER else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


@functools.cache
def operand_name(position: int) -> str:
    return private(f"operand_{position}")


def _location(at: Any) -> dict[str, Any]:
    return {
        "lineno": at.lineno,
        "col_offset": at.col_offset,
        "end_lineno": at.end_lineno,
        "end_col_offset": at.end_col_offset,
    }


def fill(text: str, at: Any, **parts: Any) -> list[ast.stmt]:
    """Statements from a template in which `F` is the frame and other capital names stand for `parts`.

    A part is a tree, a list of trees or a constant. In the place of a parameter, it is a list of names.
    """
    built: list[ast.stmt] = _builder_for(text)(_location(at), parts)
    return built


@functools.cache
def _builder_for(text: str) -> _Builder:
    return _builder(ast.parse(text).body)


def _builder(node: Any) -> _Builder:
    """A cell fills thousands of templates, so each template's tree is looked at only once."""
    if type(node) is list:
        return functools.partial(_build_list, list(map(_builder, node)))
    if not isinstance(node, ast.stmt | ast.expr | ast.withitem | ast.arguments | ast.arg):
        return lambda where, parts: node
    if type(node) is ast.arg:
        unspelt = [private(node.arg)]
        return lambda where, parts: [ast.arg(name, **where) for name in parts.get(node.arg, unspelt)]
    if type(node) is ast.Name:
        return functools.partial(_build_name, node.id, node.ctx)
    if type(node) is ast.FunctionDef:
        node.name = private(node.name)
    kind, fields = type(node), [_builder(getattr(node, field)) for field in node._fields]

    def build(where: dict[str, Any], parts: dict[str, Any]) -> Any:
        values = [field(where, parts) for field in fields]
        if kind is ast.Expr and type(values[0]) is list:  # A name that stands for statements.
            return values[0]
        made = kind(*values)
        made.__dict__.update(where)
        return made

    return build


def _build_list(items: list[_Builder], where: dict[str, Any], parts: dict[str, Any]) -> list[Any]:
    built = []
    for item in items:
        built += each if type(each := item(where, parts)) is list else [each]
    return built


def _build_name(name: str, context: ast.expr_context, where: dict[str, Any], parts: dict[str, Any]) -> Any:
    if name not in parts:
        return ast.Name(private(name), context, **where)
    return part if isinstance(part := parts[name], (ast.AST, list)) else ast.Constant(part, **where)


def loads(names: Iterable[str], at: ast.AST) -> list[ast.expr]:
    """The user's variables, as a part for `fill`."""
    return [ast.Name(name, ast.Load(), **_location(at)) for name in names]


def fill_expression(text: str, at: ast.AST, **parts: Any) -> ast.expr:
    (statement,) = fill(text, at, **parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def changed(node: Any, **fields: Any) -> Any:
    """A shallow copy: the compiler keeps the original tree."""
    made = ast.AST.__new__(type(node))
    vars(made).update(vars(node), **fields)
    return made


def copy_tree(node: Any) -> Any:
    """`deepcopy` would follow the `parent` that IPython's tracebacks hang on nodes which all trees share."""
    if type(node) is list:
        return [copy_tree(item) for item in node]
    if not isinstance(node, ast.AST) or not node._fields:
        return node
    return changed(node, **{name: copy_tree(value) for name, value in ast.iter_fields(node)})


def map_children(node: Any, transform: Callable[[ast.expr], ast.expr]) -> Any:
    """A copy with each operand transformed, in the order of evaluation."""

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        if isinstance(value, ast.Starred | ast.keyword | ast.comprehension | ast.withitem):
            return map_children(value, transform)
        is_target = isinstance(getattr(value, "ctx", None), ast.Store)
        return transform(value) if isinstance(value, ast.expr) and not is_target else value

    return changed(node, **{name: visit(value) for name, value in ast.iter_fields(node)})
