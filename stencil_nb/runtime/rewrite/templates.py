"""Build syntax trees from text, and copy them with changes.

A template's text is always our own. The user's names enter as trees, and every name that a template leaves in
the code is made one that no source can spell, so the two never meet.
"""

import ast
import copy
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any


def private(name: str) -> str:
    """What a template's name is called in the code."""
    return f"<{name}>"


FRAME = private("F")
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


@functools.cache
def _parsed(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def _location(at: Any) -> dict[str, Any]:
    return {name: getattr(at, name) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset")}


def fill(text: str, at: Any, **parts: Any) -> list[ast.stmt]:
    """Statements from a template in which `F` is the frame and other capital names stand for `parts`.

    A part is a tree, a list of trees or a constant. In the place of a parameter, it is a list of names.
    """
    where = _location(at)

    def build(node: Any) -> Any:
        if type(node) is list:
            return [item for each in map(build, node) for item in (each if type(each) is list else [each])]
        if not isinstance(node, ast.stmt | ast.expr | ast.withitem | ast.arguments | ast.arg):
            return node
        name = node.value if type(node) is ast.Expr else node
        if type(name) is ast.Name and name.id in parts and (name is node or type(parts[name.id]) is list):
            part = parts[name.id]
            return part if isinstance(part, ast.AST | list) else ast.Constant(part, **where)
        if type(node) is ast.Name:
            return ast.Name(private(node.id), node.ctx, **where)
        if type(node) is ast.arg:
            given = parts.get(node.arg, [private(node.arg)])
            return [ast.arg(parameter, **where) for parameter in given]
        made = type(node)(*[build(getattr(node, field)) for field in node._fields])
        if type(made) is ast.FunctionDef:
            made.name = private(made.name)
        vars(made).update(where)
        return made

    built: list[ast.stmt] = build(_parsed(text))
    return built


def loads(names: Iterable[str], at: ast.AST) -> list[ast.expr]:
    """The user's variables, as a part for `fill`."""
    return [ast.Name(name, ast.Load(), **_location(at)) for name in names]


def fill_expression(text: str, at: ast.AST, **parts: Any) -> ast.expr:
    (statement,) = fill(text, at, **parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def changed(node: Any, **fields: Any) -> Any:
    """A shallow copy: the compiler keeps the original tree."""
    node = copy.copy(node)
    vars(node).update(fields)
    return node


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
