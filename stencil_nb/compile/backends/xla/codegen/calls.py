"""Source for a `Call`. A library takes an array's axes as they are, and a device has them in memory order."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np

from stencil_nb.compile.backends import host_calls
from stencil_nb.compile.backends.xla.codegen.expressions import Code, type_name
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.contraction import Contraction
from stencil_nb.compile.ir.routines import Collective, Product, Solve, SparseProduct, Transform, Transposition


def result_of(call: ir.Call, code: Code) -> str:
    """Add the call to the code, and return the value of its result's buffer."""
    routine, dtype = call.routine, type_name(call.result.dtype)
    arguments = ", ".join(
        _transposed(code.values(a), np.argsort(ir.memory_order(a)).tolist())
        if isinstance(a, ir.Buffer)
        else code.name(a)
        for a in (call.buffers[1:] if isinstance(routine.meaning, Solve) else call.arguments)
    )
    result = code.names.of((call.result, "called"), routine.name.rpartition(".")[2] + "_result")
    both = f"{result}, {code.name(call.succeeded) if call.succeeded else '_'}"
    match routine.meaning:
        case Transform(domain, is_inverse, axes, lengths, norm):
            options = f'"{domain.name}", {is_inverse=}, {axes=}, {lengths=}, norm="{norm}"'
            code.add(f"{result} = fourier({arguments}, {dtype}, {options})")
        case Solve():
            code.add(f"{both} = solve({arguments}, {dtype})")
        case None | Product() | Contraction() | SparseProduct() | Transposition() | Collective():
            # Only a listing meets those with a meaning.
            host_calls.by_number[id(routine)] = routine
            objects = tuple(k for k, argument in enumerate(call.arguments) if isinstance(argument, ir.Var))
            code.add(
                f"{both} = on_host({id(routine)}, {call.result.shape}, {dtype}, {arguments}, {objects=})"
            )
        case _:
            assert_never(routine.meaning)
    return _transposed(result, ir.memory_order(call.result))


def _transposed(text: str, order: Sequence[int]) -> str:
    return text if list(order) == sorted(order) else f"jnp.transpose({text}, {tuple(order)})"
