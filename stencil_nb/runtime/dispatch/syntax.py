"""What can be told from a statement's text alone."""

import ast
from collections import Counter
from collections.abc import Iterable

from stencil_nb.compile.capture.state.source import nodes_of


def jumps(node: ast.AST, in_loop: bool = False) -> set[type]:
    """The kinds of jump that can leave a statement."""
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
        return {type(node)}
    body = node.body if isinstance(node, ast.For | ast.While) else []
    holds_no_jump = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr)
    children = () if holds_no_jump else ast.iter_child_nodes(node)
    return set().union(*(jumps(child, in_loop or child in body) for child in children))


def is_output(statement: ast.stmt) -> bool:
    """Printing and appending run in Python, with their arguments, and are not fallbacks."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("print" | "display") | ast.Attribute(_, "append"))):
            return True
    return False


def is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def mentions(nodes: Iterable[ast.AST]) -> Counter[str]:
    return Counter(part.id for node in nodes for part in nodes_of(node) if type(part) is ast.Name)


def temporaries(loop: ast.For | ast.While, in_function: Counter[str]) -> set[str]:
    """The names that stand only in the loop's body, and that each iteration assigns before it reads them."""
    found: set[str] = set()
    seen: Counter[str] = Counter()
    for statement in loop.body:
        here = mentions([statement])
        if isinstance(statement, ast.Assign):
            stores = (part for target in statement.targets for part in ast.walk(target))
            stored = Counter(p.id for p in stores if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store))
            found |= {name for name in stored if stored[name] == here[name] and name not in seen}
        elif isinstance(statement, ast.FunctionDef) and statement.name not in seen + here:
            found.add(statement.name)
        seen += here
    return {name for name in found if seen[name] == in_function[name]}
