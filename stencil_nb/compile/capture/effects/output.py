"""`print`, a text file's `write` and `flush`, and a progress bar's methods. They share one channel."""

import ast
import io
from typing import Any

from stencil_nb.compile.capture.effects import tapes
from stencil_nb.compile.capture.effects.digits import PrintedRecipes
from stencil_nb.compile.capture.effects.recipes import Evaluator, Recipes, called, method
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.channels import Applied, Known, Recipe, Role
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Value
from stencil_nb.compile.errors import Decline
from stencil_nb.system.progress_bars import is_progress_bar, quiet_twin

_OF_A_BAR = ("update", "set_description", "set_description_str", "set_postfix", "set_postfix_str")


def _takes_text(file: Any) -> bool:
    return file is None or (isinstance(file, io.TextIOBase) and not file.closed and file.writable())


def _begin(code: Evaluator, node: ast.Call) -> tuple[tapes.NewEffect, Recipes]:
    b = code.b
    effect = tapes.NewEffect(b, tapes.open_channel(b, Role.OUTPUT, b.env.builtins, "print"), node)
    return effect, PrintedRecipes(code, effect, len(b.path.block))


def _file(b: Builder, file: Value) -> Known:
    if not (isinstance(file, HostValue) and b.guards.assume(_takes_text, file)):
        raise Decline("writing to anything but an open text file has no compiled form")
    return Known(file.entry)


def _print(code: Evaluator, node: ast.Call) -> None:
    b, (effect, recipes) = code.b, _begin(code, node)
    args, named = [recipes.of(argument, is_kept=False) for argument in node.args], dict[str, Recipe]()
    for keyword in node.keywords:
        is_file = keyword.arg == "file"
        named[str(keyword.arg)] = (
            _file(b, code.evaluate(keyword.value)) if is_file else recipes.of(keyword.value, is_kept=False)
        )
    recipes.tried(called(print, args, named | {"file": Applied(io.StringIO, ())}))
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
        real, stand_in = _file(code.b, owner), Applied(io.StringIO, ())
    elif name in _OF_A_BAR and is_progress_bar(owner.value):
        real, stand_in = Known(owner.entry), Applied(quiet_twin, ())
    else:
        return False
    effect, recipes = _begin(code, node)
    action = recipes.of_call(method(name), node, real)
    recipes.tried(Applied(action.function, (stand_in, *action.args[1:])))
    effect.finish(action)
    return True
