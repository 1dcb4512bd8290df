"""How the loop along a row is vectorised."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from stencil_nb.compile.backends.numba.support.strided import WORD, element_address, key_type

_VECTOR_BYTES = 32
_SHORTEST_ALIGNED_ROW = 36
"""In vectors."""


@intrinsic
def until_aligned(typing: Any, target: Any, key: Any, start: Any, stop: Any) -> Any:
    """Where a row's stores, from `start` on, reach a vector's boundary. `stop` if they are on one, or few.

    A vector that straddles two cache lines costs twice, and most of a stencil's loads line up with its store.
    """
    size = as_dtype(target.dtype).itemsize

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        grid, indices, start, stop = args
        address = builder.ptrtoint(element_address(builder, target.ndim, grid, indices), WORD)
        short = builder.udiv(builder.and_(builder.neg(address), WORD(_VECTOR_BYTES - 1)), WORD(size))
        is_long = builder.icmp_signed(
            ">=", builder.sub(stop, start), WORD(_SHORTEST_ALIGNED_ROW * _VECTOR_BYTES // size)
        )
        pays = builder.and_(is_long, builder.icmp_signed(">", short, WORD(0)))
        return builder.select(pays, builder.add(start, short), stop)

    return types.int64(target, key_type(target.ndim), types.int64, types.int64), lower


def _loop_hint(**hints: int) -> Any:
    """A last statement for a loop. It puts LLVM's hints on the jump back, which Numba makes next."""

    def lower(context: Any, builder: ir.IRBuilder, *_: Any) -> None:
        def branch(target: ir.Block) -> ir.Instruction:
            del builder.branch
            jump, module = builder.branch(target), builder.module
            parts = [
                module.add_metadata([f"llvm.loop.{name.replace('_', '.')}", ir.IntType(32)(n)])
                for name, n in hints.items()
            ]
            loop = ir.MDValue(module, parts, name=str(len(module.metadata)))
            loop.operands = (loop, *parts)  # A loop's description has to begin with itself.
            jump.set_metadata("llvm.loop", loop)
            return jump

        builder.branch = branch

    return intrinsic(lambda typing: (types.none(), lower))


NAMES = {
    "until_aligned": until_aligned,
    # Left to itself, LLVM takes several vectors at a time, and a short row ends in many single elements.
    "vector_by_vector": _loop_hint(interleave_count=1),
    "one_by_one": _loop_hint(vectorize_width=1),
}
