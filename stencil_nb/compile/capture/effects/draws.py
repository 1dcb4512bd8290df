"""Random draws, from a `Generator`, a `RandomState` or `np.random`'s own functions.

The host calls NumPy's very method ahead of the loop, so a draw's arguments must be the same in every
iteration. Compiled code only reads the tape. `runtime/launch/draws.py` takes back what was not used.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from stencil_nb.compile.capture.effects import tapes
from stencil_nb.compile.capture.effects.recipes import called
from stencil_nb.compile.capture.objects import scalars, static_arguments, ufuncs
from stencil_nb.compile.capture.state.builder import Builder
from stencil_nb.compile.capture.state.channels import Known, Role
from stencil_nb.compile.capture.state.environment import is_generator
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import (
    SCALARS,
    Array,
    CompiledScalar,
    Items,
    Method,
    Value,
    given,
    scalar_type,
)
from stencil_nb.compile.errors import Decline, WouldRaise
from stencil_nb.compile.ir import nodes as ir

_PARAMETERS = {
    name: parameters.split()
    for names, parameters in {
        "random standard_normal standard_exponential": "size dtype",
        "random_sample standard_cauchy": "size",
        "normal laplace logistic gumbel": "loc scale size",
        "uniform": "low high size",
        "integers": "low high size dtype endpoint",
        "randint": "low high size dtype",
        "exponential rayleigh": "scale size",
        "poisson": "lam size",
        "binomial": "n p size",
        "geometric": "p size",
        "gamma": "shape scale size",
        "beta": "a b size",
        "lognormal": "mean sigma size",
        "standard_t chisquare": "df size",
        "vonmises": "mu kappa size",
        "choice": "a size replace p",
    }.items()
    for name in names.split()
}
_BY_LENGTHS = {"rand": "random_sample", "randn": "standard_normal"}
_BYTES_AT_ONCE = 1 << 16
"""For a larger temporary, the allocator would get fresh pages each time."""
Filler = Callable[[np.ndarray], None]
"""What the action of a draw gives. It fills rows of the tape, each as one call of the method would."""


def is_one(callee: Value) -> bool:
    match callee:
        case Method(HostValue(value=owner), str(name)):
            return is_method(owner, name)
    return False


def is_method(owner: object, name: str) -> bool:
    return is_generator(owner) and (name in _PARAMETERS or name in _BY_LENGTHS)


def _form(generator: Any, name: str, has_size: bool, names: tuple[str, ...], *args: Any) -> Any:
    """The dtype of an array of draws, or the type of one. It raises where the draw would."""
    spare = type(generator)(np.random.SFC64(0))
    drawn = getattr(spare, name)(**dict(zip(names, args, strict=True)), size=1 if has_size else None)
    return drawn.dtype if has_size and drawn.shape == (1,) else type(drawn)


def _are_apart(*generators: Any) -> bool:
    return len({id(generator._bit_generator) for generator in generators}) == len(generators)


def draw(
    b: Builder, site: object, generator: Value, name: str, args: list[Value], named: dict[str, Value]
) -> Value:
    assert isinstance(generator, HostValue)
    if name in _BY_LENGTHS and not named:
        name, args = _BY_LENGTHS[name], [Items(tuple, tuple(args))] * bool(args)
    parameters = _PARAMETERS.get(name, ())
    arguments = dict(zip(parameters, args, strict=False))
    if len(arguments) < len(args) or arguments.keys() & named or not named.keys() <= {*parameters}:
        raise Decline(f"{name} with these arguments has no compiled form")
    arguments |= named
    if name == "normal" and any(isinstance(value, Array | CompiledScalar) for value in arguments.values()):
        return _shifted_normal(b, site, generator, arguments)
    size = arguments.pop("size", None)
    lengths = static_arguments.several(b, size) if given(size) else []
    shape = tuple(scalars.fixed_integer(b, length) for length in lengths)
    known = {key: _argument(b, name, key, value) for key, value in arguments.items()}
    spelling = (b.guards.constant(each, literal=False) for each in (name, given(size), tuple(known)))
    form = b.guards.assume(_form, generator, *spelling, *known.values())
    is_array = isinstance(form, np.dtype)
    if not (is_array or form in SCALARS) or min(shape, default=1) < 1 or bool in map(scalar_type, lengths):
        raise Decline(f"{name} with these arguments has no compiled form")

    channel = tapes.open_channel(b, Role.GENERATOR, generator, b.env.labels.get(generator.entry, "rng"))
    others = [each.owner for each in b.channels.values() if is_generator(each.owner.value)]
    if others[1:] and not b.guards.assume(_are_apart, *others):
        raise Decline("two generators draw from one stream")
    b.env.use_library(is_cupy=False)
    effect = tapes.NewEffect(b, channel, site)
    dtype = form if is_array else SCALARS[form]
    row = effect.row(effect.tape(dtype, shape, ir.dense_strides(shape, range(len(shape)))))
    result = ufuncs.copy(b, row) if is_array else CompiledScalar(b.let(row.access), form)
    keywords = {key: Known(value.entry) for key, value in known.items()}
    effect.finish(
        called(partial(_filler, name, shape if is_array else None), [Known(generator.entry)], dict(keywords))
    )
    return result


def _argument(b: Builder, name: str, key: str, value: Value) -> HostValue:
    is_a_table = name == "choice" and key in ("a", "p")
    known = (static_arguments.plain_with_lists if is_a_table else static_arguments.plain)(b, value)
    if known is None or (isinstance(known.value, tuple) and not is_a_table):
        raise Decline(f"the {key} of {name} has to be one number that is the same in every step")
    if key == "replace" and not b.guards.assume(bool, known):
        raise Decline("choice without replacement has no compiled form")
    return known


@cache
def _rounds_twice() -> bool:
    """Whether this build of NumPy computes `loc + scale * z` without a fused multiply-add."""
    standard = np.random.default_rng(0).standard_normal(64)
    return np.array_equal(np.random.default_rng(0).normal(0.1, 0.3, 64), 0.1 + 0.3 * standard)


def _shifted_normal(b: Builder, site: object, generator: Value, arguments: dict[str, Value]) -> Value:
    """A `loc` or `scale` that only the run knows is applied to standard draws, as NumPy applies it."""
    loc, scale = (
        arguments.pop(key, b.guards.constant(usual)) for key, usual in (("loc", 0.0), ("scale", 1.0))
    )
    shape = ufuncs.broadcast(*map(ufuncs.shape_of, (loc, scale)))
    is_centred = isinstance(loc, HostValue) and scalar_type(loc) and not b.guards.assume(bool, loc)
    if ufuncs.common_type(loc, scale).kind == "c" or not (is_centred or _rounds_twice()):
        raise Decline("normal with these arguments has no compiled form")
    box = ufuncs.shape_of(scale)
    is_negative = ir.Op("signbit", (ufuncs.element(b, scale, box, ir.FLOAT),), ir.BOOL)
    is_refused = b.reduce("bitwise_or", is_negative, box, "any") if box else is_negative
    b.check(ir.Op("logical_not", (is_refused,), ir.BOOL), "a scale may be negative")
    if shape and not given(arguments.get("size")):
        arguments["size"] = Items(tuple, tuple(scalars.size(b, length) for length in shape))
    standard = draw(b, site, generator, "standard_normal", [], arguments)
    drawn = ufuncs.shape_of(standard)
    if ufuncs.broadcast(shape, drawn) != drawn:
        raise WouldRaise("ValueError")
    value = ir.Op(
        "multiply", tuple(ufuncs.element(b, v, drawn, ir.FLOAT) for v in (scale, standard)), ir.FLOAT
    )
    value = ir.Op("add", (ufuncs.element(b, loc, drawn, ir.FLOAT), value), ir.FLOAT)
    if not isinstance(standard, Array):
        return CompiledScalar(b.let(value), float)
    result = b.allocate(drawn, ir.FLOAT)
    b.assign(result, value)
    return result


def _filler(name: str, shape: ir.Shape | None, generator: Any, /, **arguments: Any) -> Filler:
    function = getattr(generator, name)
    takes_out = type(generator) is np.random.Generator and _PARAMETERS[name] == ["size", "dtype"]
    # A call takes small integers from words of 32 bits, and drops what is left of its last word.
    can_be_one_call = np.dtype(arguments.get("dtype", float)).itemsize >= 4

    def fill(rows: np.ndarray) -> None:
        if takes_out and shape is not None:
            function(**arguments, out=rows)
        elif can_be_one_call:
            at_once = max(_BYTES_AT_ONCE // rows[:1].nbytes, 1)
            for start in range(0, len(rows), at_once):
                some = rows[start : start + at_once]
                some[...] = function(**arguments, size=some.shape)
        else:
            for row in range(len(rows)):
                rows[row] = function(**arguments, size=shape)

    return fill
