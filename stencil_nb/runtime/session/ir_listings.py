"""The IR after one pass: `ir:capture`, `ir:inline_temporaries`, or `ir:cupy.double_buffer` for a target's."""

from stencil_nb.compile.capture.region import Capture
from stencil_nb.compile.ir import printing
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.passes import common_passes
from stencil_nb.compile.passes.pipeline import Pass, names_of, run_passes
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.runtime.session.targets import load_backend, target_named

_FAMILIES = ("numba", "jax", "cupy", "mpi")


def passes_up_to(name: str, settings: ScheduleSettings, capture: Capture | None = None) -> list[Pass]:
    """Those of one list, with the named pass last. Raise ValueError if there is no such pass."""
    family = name.rpartition(".")[0]
    if family in _FAMILIES:
        passes = list(load_backend(target_named(family)).pipeline(settings))
        names = [f"{family}.{each}" for each in names_of(passes)]
    else:
        passes = common_passes(capture.numpy_scalars if capture else ())
        names = names_of(passes)
    if name not in (*names, "capture"):
        others = "" if family in _FAMILIES else " A target's own follow its name, as in cupy.double_buffer."
        raise ValueError(f"unknown pass {name!r}. After capture come {', '.join(names)}.{others}")
    return passes[: ["capture", *names].index(name)]


def ir_after(name: str, capture: Capture, lowered: Program, settings: ScheduleSettings) -> str:
    """A target's passes start from `lowered`, where the common ones have ended."""
    start = lowered if "." in name else capture.program
    return printing.listing(run_passes(start, passes_up_to(name, settings, capture)))
