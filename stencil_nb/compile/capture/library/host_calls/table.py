"""The library functions that compile to a `Call`, by name, so that no library has to be imported."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.library import creation
from stencil_nb.compile.capture.library.host_calls import solves, transforms
from stencil_nb.compile.capture.library.host_calls.emit import Invocation
from stencil_nb.compile.capture.objects import attributes
from stencil_nb.compile.capture.state import source
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Value
from stencil_nb.compile.errors import WouldRaise

Handler = Callable[..., Value]
_Called = Callable[[Builder, Invocation], Value]

_FOURIER = [
    f"{kind}{axes}" for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft") for axes in ("", "2", "n")
]
_TRIGONOMETRIC = [f"{kind}{axes}" for kind in ("dct", "idct", "dst", "idst") for axes in ("", "n")]
_TRANSFORMS = dict.fromkeys([*_FOURIER, *_TRIGONOMETRIC], transforms.transform)
_FACTORISING, _SUBSTITUTING = partial(solves.of_matrices, True), partial(solves.of_matrices, False)

_CALLED: dict[str, dict[str, _Called]] = {
    "numpy.fft": {**_TRANSFORMS},
    "scipy.fft": {**_TRANSFORMS},
    "scipy.fftpack": {**_TRANSFORMS},
    "numpy.linalg": dict.fromkeys(["solve", "inv", "det", "cholesky", "eigvalsh"], _FACTORISING),
    "scipy.linalg": {
        **dict.fromkeys(["solve", "inv", "cholesky", "expm", "solve_banded", "solveh_banded"], _FACTORISING),
        **dict.fromkeys(["lu_solve", "cho_solve", "cho_solve_banded", "solve_triangular"], _SUBSTITUTING),
    },
    "scipy.sparse.linalg": {"spsolve": solves.sparse_solve},
}
_HELPERS: dict[str, Callable[[Callable[..., Any]], Handler]] = {
    "fftshift": lambda _: partial(transforms.shift, 1),
    "ifftshift": lambda _: partial(transforms.shift, -1),
    "fftfreq": lambda function: partial(creation.tabulated, function),
    "rfftfreq": lambda function: partial(creation.tabulated, function),
}
"""Those of the modules of transforms that need no call."""


def _place_of(function: Any) -> tuple[str, str] | None:
    """Its public module and its name, if it is one of those libraries' own."""
    kind = type(function)
    if kind is types.FunctionType:
        if not source.is_infrastructure(function):
            return None
    elif kind is not type(np.roll) and (kind.__module__, kind.__name__) != ("uarray", "_Function"):
        return None
    module, name = str(function.__module__).partition("._")[0], function.__name__
    is_public = module in _CALLED and getattr(sys.modules.get(module), name, None) is function
    return (module, name) if is_public else None


def handler_of(callee: Value) -> Handler | None:
    if not isinstance(callee, HostValue):
        return None
    function = callee.value
    if type(function) is types.BuiltinFunctionType and attributes.is_factorisation(function.__self__):
        return partial(solves.with_factors, callee) if function.__name__ == "solve" else None
    if not (place := _place_of(function)):
        return None
    callee.guards.assume(_place_of, callee)  # SciPy's wrappers have the same type and code.
    return _handler(function, *place)


@functools.cache
def _handler(function: Callable[..., Any], module: str, name: str) -> Handler | None:
    if name in _HELPERS:
        return _HELPERS[name](function)
    if name not in _CALLED[module]:
        return None
    signature, spelling = inspect.signature(function), f"{module.replace('numpy', 'np')}.{name}"

    def handler(b: Builder, /, *args: Value, **keywords: Value) -> Value:
        try:
            arguments = signature.bind(*args, **keywords).arguments
        except TypeError as error:
            raise WouldRaise(error) from None
        return _CALLED[module][name](b, Invocation(spelling, function, dict(arguments), len(args)))

    return handler
