"""The complex exponential, of which a split-step method takes one for each point in each step."""

from stencil_nb.compile.backends.numba.llvm import libraries
from stencil_nb.compile.backends.numba.llvm.complex_numbers import Complex
from stencil_nb.compile.backends.numba.llvm.values import Slot, Value
from stencil_nb.compile.backends.numba.llvm.vector_math import exp_log, trigonometry


def _exceeds(x: Value, limit: float) -> Value:
    """NaN does, and raises no flag."""
    return abs(x).bits > x.like(limit).bits


def exp(z: Complex) -> Complex:
    """NumPy's own loop takes the parts that are not finite, or so large that a factor could overflow."""
    unusual = _exceeds(z.real, z.real.by_width(80.0, 700.0)) | _exceeds(z.imag, 2.0**17)
    size, angle = exp_log.exp(z.real.unless(unusual, 0)), z.imag.unless(unusual, 0)
    usual = size * trigonometry.cos(angle), size * trigonometry.sin(angle)
    slots = [Slot.holding(part, z.lanes) for part in usual]
    with z.code.stream(z.lanes).when(unusual.any()):
        exact = libraries.call_numpy("exp", z)
        assert isinstance(exact, Complex)
        for slot, part, other in zip(slots, usual, exact, strict=True):
            slot.store(part.unless(unusual, other))
    return Complex(*(slot.load() for slot in slots))
