"""From generated source to what XLA makes of it, through caches in memory and on disk.

XLA's runtime flushes subnormal numbers to zero on its own threads. In JAX 0.10, `xla_cpu_ftz=false` does not
stop that.
"""

import functools
import hashlib
import linecache
import re
from typing import Any, NamedTuple

import jax
import numpy as np

from stencil_nb.compile.backends.mirrors import device_shape
from stencil_nb.compile.backends.printer import quotations
from stencil_nb.compile.backends.xla.availability import chosen_devices
from stencil_nb.compile.backends.xla.codegen.function import Function
from stencil_nb.compile.backends.xla.passes.pipeline import xla_passes
from stencil_nb.compile.backends.xla.patterns import Patterns, patterns_for
from stencil_nb.compile.backends.xla.run.devices import Device, Devices, device_for, numpy_rules
from stencil_nb.compile.backends.xla.run.disk_cache import compile_or_load
from stencil_nb.compile.backends.xla.support.arrays import Tracked
from stencil_nb.compile.errors import TargetError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.pipeline import run_passes

_HOISTING_PASSES = "while-loop-invariant-code-motion,while-loop-expensive-invariant-code-motion"
_BARRIER_PASSES = "cse_barrier_expander,small-while-loop-hoisting"
_NO_LIBERTIES = ("xla_cpu_enable_fast_math", "xla_cpu_enable_fast_min_max", "xla_gpu_ftz")
"""The user's XLA_FLAGS could turn these on, and lose NaN or digits.

No option brings subnormal numbers back on the CPU: XLA's threads flush them to zero (JAX 0.10).
"""


def load(source: str) -> dict[str, Any]:
    """The namespace of a generated module. JAX's messages can quote its lines."""
    filename = f"<stencil_nb jax {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace


def placed(program: ir.Program, place: str, fast_math: bool = False) -> tuple[Function, Device | Devices]:
    """The program as a function for the devices that the user has chosen, and those that it runs on."""
    handles = chosen_devices(place)
    lowered = run_passes(program, xla_passes())
    function = Function(lowered, patterns_for(device_for(handles).platform), fast_math, devices=len(handles))
    return function, device_for(handles[: function.plan.devices])


class _Signature(NamedTuple):
    arguments: tuple[Any, ...]
    results: tuple[Any, ...]


def _signature(function: Function, device: Device | Devices | None, final: bool) -> _Signature:
    abstract = device.abstract if device else jax.ShapeDtypeStruct

    def of(symbol: ir.Symbol) -> Any:
        if isinstance(symbol, ir.Var):
            return abstract((), symbol.dtype)
        values = abstract(device_shape(symbol), symbol.dtype)
        return Tracked(values, integer, integer) if symbol in function.tracked else values

    integer = abstract((), ir.INT)
    state, given = tuple(of(slot.tail) for slot in function.slots), tuple(map(of, function.given))
    bounds = (integer, integer) if function.program.loop else ()
    shown = tuple(map(of, function.shown)) if final or not bounds else ()
    return _Signature((*bounds, state, given), (state, shown))


def _jitted(source: str, signature: _Signature, final: bool, patterns: Patterns, **overrides: Any) -> Any:
    namespace = load(source)
    namespace.update(overrides)
    entry = namespace.get("run") or functools.partial(namespace["advance"], final=final)
    sharding = next((leaf.sharding for leaf in jax.tree.leaves(signature)), None)
    if isinstance(sharding, jax.NamedSharding):
        ins, outs = jax.tree.map(lambda leaf: leaf.sharding.spec, signature)
        entry = jax.shard_map(entry, mesh=sharding.mesh, in_specs=ins, out_specs=outs, check_vma=False)
    state = len(signature.arguments) - 2
    return jax.jit(entry, donate_argnums=(state,) * (patterns.donate == "on"), keep_unused=True)


@functools.lru_cache(maxsize=256)
def _compile(source: str, signature: _Signature, final: bool, patterns: Patterns, platform: str) -> Any:
    # A hoisted array is one more stream of memory, and one more allocation in each call.
    skipped = [_HOISTING_PASSES] * (patterns.hoist == "off")
    # JAX 0.10 would take the barriers out before it fuses for the CPU, and cannot put one in a small loop.
    skipped += [_BARRIER_PASSES] * (platform == "cpu")
    with numpy_rules():
        lowered = _jitted(source, signature, final, patterns).lower(*signature.arguments)
        options = {"xla_disable_hlo_passes": ",".join(skipped), **dict.fromkeys(_NO_LIBERTIES, False)}
        return compile_or_load(lowered, options, platform)


def compile_function(function: Function, device: Device | Devices) -> tuple[list[Any], bool]:
    """The function and, if it differs, its final iteration. Also whether they are new to the process."""
    if reason := _beyond(device.platform, function.program):
        raise TargetError(reason)
    # The user's quoted lines make no different code.
    source = "\n".join("" if line.lstrip().startswith("#") else line for line in function.source.split("\n"))
    finals = (False, True) if function.program.loop and function.shown else (False,)
    misses = _compile.cache_info().misses
    compiled = [
        _compile(source, _signature(function, device, final), final, function.patterns, device.platform)
        for final in finals
    ]
    return compiled, _compile.cache_info().misses > misses


def _beyond(platform: str, program: ir.Program) -> str:
    """Why a platform should not run the program, or nothing."""
    made = (s.buffer for s in walk.statements(program.body) if isinstance(s, ir.Allocate))
    for buffer in (*program.inputs, *made) if platform == "tpu" else ():
        if isinstance(buffer, ir.Buffer) and buffer.dtype in (np.float64, np.complex128):
            narrow = "float32" if buffer.dtype.kind == "f" else "complex64"
            return (
                f"a TPU has no {buffer.dtype} arithmetic, and {buffer.name} is {buffer.dtype}. "
                f"Make the arrays {narrow}, or choose jax:cpu or jax:gpu."
            )
    return ""


def stablehlo(program: ir.Program, place: str) -> str:
    """It needs no device of that platform."""
    here = chosen_devices("")[0].platform.replace("gpu", "cuda")
    platform = {"gpu": "cuda", "": here}.get(place, place)
    function, device = (
        placed(program, "")
        if platform == here
        else (Function(run_passes(program, xla_passes()), patterns_for(platform)), None)
    )
    signature = _signature(function, device if function.plan.devices > 1 else None, False)
    # A call back to the host belongs to one process, and cannot be exported.
    jitted = _jitted(function.source, signature, False, function.patterns, host_allows=lambda *_: True)
    with numpy_rules():
        lowered = jitted.trace(*signature.arguments).lower(lowering_platforms=(platform,))
    note = f"// This would not run: {reason}\n" if (reason := _beyond(platform, program)) else ""
    return f"// StableHLO for {platform}\n{note}{_quoted(lowered.as_text(debug_info=True), function.source)}"


def _quoted(module: str, source: str) -> str:
    """With the user's lines in the place of the debugging locations."""
    places, under = dict(re.findall(r"^(#loc\d*) = (.*)", module, re.MULTILINE)), quotations(source)

    def quotes(text: str) -> list[str]:
        if found := re.search(r'"<stencil_nb jax \w+>":(\d+)', text):
            return under[int(found[1]) - 1]
        return next(filter(None, (quotes(places[name]) for name in re.findall(r"#loc\d*", text))), [])

    lines: list[str] = []
    last: list[str] = []
    for line in (line for line in module.splitlines() if not line.startswith("#loc")):
        if (now := quotes(line)) and now != last:
            lines += [f"{line[: -len(line.lstrip())]}// {quote}" for quote in now]
            last = now
        lines.append(re.sub(r' loc\((#loc\d*|unknown|"[^"]*"(\(#loc\d*\))?)\)', "", line))
    return "\n".join(lines) + "\n"


def optimised_hlo(program: ir.Program, place: str) -> str:
    (compiled, *_), _ = compile_function(*placed(program, place))
    blocks = re.sub(r",? metadata=\{.*?\}", "", compiled.as_text()).split("\n\n")
    # The other blocks are tables of the Python frames that the operations were traced in.
    return "\n\n".join(block for block in blocks if block.lstrip().startswith(("HloModule", "%", "ENTRY")))
