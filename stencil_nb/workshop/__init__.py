"""What the lessons share: their sizes and target, the checks of exercises, and still pictures.

It needs the `notebook` extra. `notebooks/README.md` shows how to write an exercise with it.
"""

from stencil_nb.workshop.checks import check, expect, expect_close, expect_compiled, explain, lines_run
from stencil_nb.workshop.cuda import bytes_moved, copy_bandwidth, cuda_kernel
from stencil_nb.workshop.pictures import plot, show
from stencil_nb.workshop.setting_up import available, choose_gpu, choose_target, need_jax, size

__all__ = [
    "available",
    "bytes_moved",
    "check",
    "choose_gpu",
    "choose_target",
    "copy_bandwidth",
    "cuda_kernel",
    "expect",
    "expect_close",
    "expect_compiled",
    "explain",
    "lines_run",
    "need_jax",
    "plot",
    "show",
    "size",
]
