"""Whether a number can be changed while a loop runs."""

import ast
import contextlib
import numbers
import types

from stencil_nb.runtime.reach.reachable import Reach, globals_read
from stencil_nb.runtime.session.observer import Progress


def obstacle(name: str, progress: Progress) -> str:
    """Why changing the variable would do nothing to the loop that is running, or nothing."""
    loop, where = progress.loop, f"the loop on line {progress.loop.lineno}"
    try:
        value = progress.lookup(name)
    except KeyError:
        return f"there is no variable named {name} when {where} starts"
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        return f"{name} is of type {type(value).__name__}, not a number"
    # A `for` loop's head is evaluated once.
    parts = [loop.target, *loop.body] if isinstance(loop, ast.For) else [loop.test, *loop.body]
    names = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)]
    if any(node.id == name and isinstance(node.ctx, ast.Store) for node in names):
        return f"{where} sets {name} itself"
    if any(node.id == name for node in names) or _is_read_by_a_helper(name, {n.id for n in names}, progress):
        return ""
    return f"{where} does not read {name}. Move what is computed from it into the loop"


def _names_before_the_loop(cell: str, progress: Progress) -> list[ast.Name]:
    """Any line of the cell may have run before a function's loop."""
    names = (node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name))
    loop = progress.loop
    start = (
        (loop.iter.end_lineno, loop.iter.end_col_offset) if isinstance(loop, ast.For) else (loop.lineno, 0)
    )
    return [node for node in names if progress.in_a_function or (node.lineno, node.col_offset) < start]


def may_be_read_before(name: str, cell: str, progress: Progress) -> bool:
    """Whether something may have been computed from the variable by the time that the loop starts."""
    used = {node.id for node in _names_before_the_loop(cell, progress) if isinstance(node.ctx, ast.Load)}
    return progress.in_a_function or name in used or _is_read_by_a_helper(name, used, progress)


def is_assigned_before(name: str, cell: str, progress: Progress) -> bool:
    names = _names_before_the_loop(cell, progress)
    return any(node.id == name and isinstance(node.ctx, ast.Store) for node in names)


def _is_read_by_a_helper(name: str, used: set[str], progress: Progress) -> bool:
    variables = {}
    for each in used:
        with contextlib.suppress(KeyError):
            variables[each] = progress.lookup(each)
    reached = Reach(compile("", "", "exec"), variables, variables).found.values()
    functions = [value for _, value in reached if type(value) is types.FunctionType]
    if progress.is_local(name):
        return any(name in function.__code__.co_freevars for function in functions)
    return any(name in globals_read(function.__code__) for function in functions)
