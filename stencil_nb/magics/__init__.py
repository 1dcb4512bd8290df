"""The `%%stencil` cell magic: options in, a call to the runtime, a display out."""

from stencil_nb.magics.stencil import StencilMagics

__all__ = ["StencilMagics"]
