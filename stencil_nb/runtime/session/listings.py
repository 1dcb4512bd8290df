"""The listings: generated code for reading, by the names that `--show` and `Report.source` take.

A listing's name is a target's, as in `jax:gpu`, or a stage of compilation, as in `hlo` or `ptx:sm_90`.
"""

import re

from stencil_nb.compile.capture.region import Capture
from stencil_nb.compile.ir import printing
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.runtime.session.ir_listings import ir_after, passes_up_to
from stencil_nb.runtime.session.targets import known, load_backend, parts_of, target_named

TITLES = {
    "ir": "IR",
    "numpy": "NumPy",
    "numba": "Numba",
    "asm": "Assembly",
    "jax": "JAX",
    "stablehlo": "StableHLO",
    "hlo": "Optimised HLO",
    "cupy": "CUDA C",
    "ptx": "PTX",
    "mpi": "Ranks",
}
_LOWER_STAGES = {"numba": ("asm",), "jax": ("stablehlo", "hlo"), "cupy": ("ptx",)}
_OTHER_LISTINGS = {"numba": ("asm",), "jax": ("stablehlo:cuda", "stablehlo:rocm", "stablehlo:tpu")}
_FAMILIES = {stage: family for family, stages in _LOWER_STAGES.items() for stage in stages}
_PLACES = {"stablehlo": "cpu|gpu|cuda|rocm|tpu", "hlo": "cpu|gpu|tpu", "ptx": r"sm_\d+|\d+|emulated"}


def known_listing(name: str) -> str:
    """The listing that `name` stands for. Its target may be missing. Raise ValueError if there is none."""
    stage, _, place = str(name).partition(":")
    if stage == "ir" and place:
        passes_up_to(place, ScheduleSettings())
        return name
    if stage not in _PLACES:
        return name if name in ("ir", "asm") else known(name)
    if place and not re.fullmatch(_PLACES[stage], place):
        choices = "an architecture such as sm_90" if stage == "ptx" else _PLACES[stage].replace("|", ", ")
        raise ValueError(f"unknown platform {place!r}: {stage} is for {choices}.")
    return name


def stages_of(name: str) -> list[str]:
    """A listing and, if it is a target's own, those that the target's compiler makes from it.

    Assembly is left out, because it takes as long again to compile.
    """
    stage, colon, place = name.partition(":")
    return [name, *(f"{lower}{colon}{place}" for lower in _LOWER_STAGES.get(stage, ()) if lower != "asm")]


def every_listing(target: str) -> list[str]:
    """All that can be read for a target."""
    others = _OTHER_LISTINGS.get(target_named(target).family, ())
    return list(dict.fromkeys([*stages_of(known(target)), *others, "ir"]))


def title(name: str) -> str:
    stage, place = parts_of(name)
    if stage == "ir" and place:
        return f"IR after {place}"
    if stage == "mpi" and place:
        grid, gpus, _ = place.partition("+")
        return f"{grid} {'GPU ' * bool(gpus)}rank{'s' * (grid != '1')}".strip()
    return TITLES.get(stage, stage) + (f" for {place}" if place and place != "emulated" else "")


def listing(capture: Capture, program: Program, name: str, settings: ScheduleSettings) -> str:
    stage, place = parts_of(name)
    if stage == "ir":
        return ir_after(place, capture, program, settings) if place else printing.listing(program)
    text = load_backend(target_named(_FAMILIES.get(stage, stage))).listing(program, stage, place, settings)
    if capture.differs_on_ranks:  # The obstacle may not be in the program that ranks would get.
        return re.sub(r"\A# Not distributed, .*", "# Compiled for one process: list it under -t mpi.", text)
    return text
