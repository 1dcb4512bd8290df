"""`print`, a text file's `write` and `flush`, and a progress bar's methods. They share one channel."""

import ast
import io
import sys
from typing import Any

from stencil_nb.compile.capture.effects import tapes
from stencil_nb.compile.capture.effects.digits import PrintedRecipes
from stencil_nb.compile.capture.effects.recipes import Evaluator, Recipes, called, method
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.channels import Applied, Known, Recipe, Role
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Value, given
from stencil_nb.compile.errors import Decline
from stencil_nb.system.progress_bars import is_progress_bar, quiet_twin

_OF_A_BAR = ("update", "set_description", "set_description_str", "set_postfix", "set_postfix_str")


def _encoding(file: Any) -> tuple[str, str] | None:
    """With its way of handling errors. None unless it is an open text file."""
    if isinstance(file, io.TextIOBase) and not file.closed and file.writable():
        return file.encoding or "utf-8", file.errors or "strict"
    return None


def _encoding_of_stdout(system: Any) -> tuple[str, str] | None:
    """Unlike another file, this may be any object that has `write`."""
    return _encoding(system.stdout) if isinstance(system.stdout, io.IOBase) else ("utf-8", "replace")


def _twin_of_file(b: Builder, file: Value | None) -> Applied:
    """A file in memory that refuses the same text, on which to try a call."""
    if not given(file):
        found = b.guards.assume(_encoding_of_stdout, b.guards.constant(sys, literal=False))
    else:
        found = isinstance(file, HostValue) and b.guards.assume(_encoding, file)
    if not found:
        raise Decline("writing to anything but an open text file has no compiled form")
    return Applied(lambda: io.TextIOWrapper(io.BytesIO(), *found), ())


def _begin(code: Evaluator, node: ast.Call) -> tuple[tapes.NewEffect, Recipes]:
    b = code.b
    effect = tapes.NewEffect(b, tapes.open_channel(b, Role.OUTPUT, b.env.builtins, "print"), node)
    return effect, PrintedRecipes(code, effect, len(b.path.block))


def _print(code: Evaluator, node: ast.Call) -> None:
    (effect, recipes), file = _begin(code, node), None
    args, named = [recipes.of(argument, is_kept=False) for argument in node.args], dict[str, Recipe]()
    for keyword in node.keywords:
        if keyword.arg == "file":
            file = code.evaluate(keyword.value)
        else:
            named[str(keyword.arg)] = recipes.of(keyword.value, is_kept=False)
    recipes.tried(called(print, args, named | {"file": _twin_of_file(code.b, file)}))
    named |= {"file": Known(file.entry)} if isinstance(file, HostValue) else {}
    effect.finish(called(print, args, named))


def show(code: Evaluator, node: ast.Call) -> bool:
    """Capture a call whose result is not used. False if it is no output."""
    match node.func:
        case ast.Name() if isinstance(callee := code.peek(node.func), HostValue) and callee.value is print:
            _print(code, node)
            return True
        case ast.Attribute(holder, name) if name in ("write", "flush", *_OF_A_BAR):
            owner = code.peek(holder)
            return isinstance(owner, HostValue) and _call_method(code, node, owner, name)
    return False


def _call_method(code: Evaluator, node: ast.Call, owner: HostValue, name: str) -> bool:
    if name in ("write", "flush") and isinstance(owner.value, io.TextIOBase):
        stand_in = _twin_of_file(code.b, owner)
    elif name in _OF_A_BAR and is_progress_bar(owner.value):
        stand_in = Applied(quiet_twin, ())
    else:
        return False
    effect, recipes = _begin(code, node)
    action = recipes.of_call(method(name), node, Known(owner.entry))
    recipes.tried(Applied(action.function, (stand_in, *action.args[1:])))
    effect.finish(action)
    return True
