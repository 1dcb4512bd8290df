"""Source for a reduction's accumulator: its start, its steps and its result."""

import numpy as np

from stencil_nb.compile.backends.numba.codegen.expressions import operation, type_name
from stencil_nb.compile.ir import nodes as ir

_ON_FLOATS = {"add": "add", "maximum": "largest", "minimum": "smallest"}


class Accumulator:
    def __init__(self, op: str, dtype: np.dtype, value: ir.Expr | None = None) -> None:
        """`value` is what is reduced, where that is known."""
        is_magnitude = isinstance(value, ir.Op) and value.name == "absolute" and value.args[0].dtype == dtype
        self._on_floats = "largest_magnitude" if op == "maximum" and is_magnitude else _ON_FLOATS.get(op)
        self._op, self._result, self._dtype = op, ir.Var("result", dtype), dtype
        self.is_compensated = op == "add" and dtype.kind == "f"
        """Sums of blocks are added with their rounding errors kept."""

    def neutral(self) -> str:
        number = ir.neutral(self._op, self._dtype)
        if self._dtype == ir.BOOL:
            return repr(bool(number))
        return f"{type_name(self._dtype)}({repr(number).replace('inf', 'np.inf')})"

    def combine(self, so_far: str, value: str) -> str:
        if self._dtype.kind == "f":
            return f"{self._on_floats}({so_far}, {value})"
        return operation(ir.Op(self._op, (self._result,) * 2, self._dtype), [(so_far, 0), (value, 0)])[0]

    def start(self) -> str:
        return "(0.0, 0.0)" if self.is_compensated else self.neutral()

    def resumed(self, kept: str) -> str:
        """The total that `kept` gave."""
        return f"({kept}.real, {kept}.imag)" if self.is_compensated else kept

    def kept(self, total: str) -> str:
        """One number from which the reduction can go on."""
        return f"as_complex({total})" if self.is_compensated else total

    def gather(self, total: str, part: str) -> str:
        return f"accumulate({total}, {part})" if self.is_compensated else self.combine(total, part)

    def finish(self, total: str) -> str:
        return f"rounded({total})" if self.is_compensated else total
