"""One NumPy operation on distributed arrays, outside compiled code. The operation is compiled by itself."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state.aliasing import Sharded
from stencil_nb.compile.errors import CompileError
from stencil_nb.runtime.api import stencil
from stencil_nb.runtime.dispatch.rank_agreement import single_operation


@stencil(target="numba", strict=True)
def _call(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return function(*args, **keywords)


@stencil(target="numba", strict=True)
def _load(array: Any, key: Any) -> Any:
    return array[key]


@stencil(target="numba", strict=True)
def _store(array: Any, key: Any, value: Any) -> None:
    array[key] = value


def call(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    return _compiled(getattr(function, "__name__", "this").lstrip("_"), _call, function, args, keywords)


def load(array: Sharded, key: Any) -> Any:
    return _compiled("this index", _load, array, key)


def store(array: Sharded, key: Any, value: Any) -> None:
    _compiled("this assignment", _store, array, key, value)


def _compiled(name: str, kernel: Any, *args: Any) -> Any:
    reason = "it has no compiled form"
    if single_operation.get():  # The compiler expects NumPy to raise, which it does before it reads anything.
        kernel.__wrapped__(*_stand_in(args))
        if kernel is _store:  # It changes nothing, as the last part of `u[1:] += v` does not.
            return None
    else:
        token = single_operation.set(name)
        try:
            return kernel(*args)
        except CompileError as error:
            reason = error.reason
        finally:
            single_operation.reset(token)
    raise TypeError(f"{name} cannot be used on a distributed array: {reason}. Gather the array first.")


def _stand_in(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_stand_in, value))
    if type(value) is dict:
        return {name: _stand_in(part) for name, part in value.items()}
    if not isinstance(value, Sharded):
        return value
    view = value.__sharding__().view
    return np.lib.stride_tricks.as_strided(np.zeros(1, view.dtype), view.shape, [0] * len(view.shape))
