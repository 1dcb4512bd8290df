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
