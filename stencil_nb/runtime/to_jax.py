"""`stencil_nb.to_jax`."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from stencil_nb.compile.capture.state import source
from stencil_nb.compile.errors import CompileError, Decline, Span, WouldRaise
from stencil_nb.runtime.session.targets import resolve

_ADVICE = "A JAX function cannot hand a line to Python, so all of it has to compile."


def to_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a NumPy function, which may work in place, into a pure JAX function.

    The new function returns what `function` returns, and changes neither its arguments nor any global. It
    works under `jax.grad`, `jax.jit` and `jax.vmap`. A line that does not compile is a `CompileError`.
    """
    if isinstance(function, types.MethodType):
        return functools.partial(to_jax(function.__func__), function.__self__)
    inner = source.unwrap(function)
    if not isinstance(inner, types.FunctionType):
        hint = ": wrap it in a def or a lambda" if callable(function) else ""
        raise TypeError(f"to_jax takes a Python function, not {type(function).__name__}{hint}")
    resolve("jax")
    from stencil_nb.compile.backends.xla.run import traced_call

    span = Span(inner.__code__.co_filename, inner.__code__.co_firstlineno)
    signature = inspect.signature(inner, follow_wrapped=False)

    @functools.wraps(inner, updated=())
    def transformed(*args: Any, **keywords: Any) -> Any:
        signature.bind(*args, **keywords)
        try:
            return traced_call.call(inner, args, keywords, span)
        except WouldRaise as fault:
            advice = fault.detail or "It would in NumPy too."
            raise CompileError(fault.reason, fault.span or span, "cannot run", advice) from None
        except Decline as decline:
            raise CompileError(decline.reason, decline.span or span, "cannot run in JAX", _ADVICE) from None

    return transformed
