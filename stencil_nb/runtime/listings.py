"""The kinds of generated code that can be read, by the names that `--show` and `Report.source` take."""

from stencil_nb.compile.ir import printing
from stencil_nb.compile.ir.nodes import Program
from stencil_nb.runtime.targets import known, load_backend

TITLES = {
    "ir": "IR",
    "numpy": "NumPy",
    "numba": "Numba",
    "jax": "JAX",
    "stablehlo": "StableHLO",
    "hlo": "Optimised HLO",
}
_LOWER_STAGES = {"jax": ("stablehlo", "hlo")}
_FAMILIES = {stage: family for family, stages in _LOWER_STAGES.items() for stage in stages}
_PLATFORMS = {"stablehlo": ("cpu", "gpu", "cuda", "rocm", "tpu"), "hlo": ("cpu", "gpu", "tpu")}


def known_listing(name: str) -> str:
    """The listing that `name` stands for. Its target may be missing. Raise ValueError if there is none."""
    stage, _, place = str(name).partition(":")
    if name == "ir" or (stage in _PLATFORMS and not place):
        return name
    if stage not in _PLATFORMS:
        return known(name)
    if place not in _PLATFORMS[stage]:
        raise ValueError(f"unknown platform {place!r}: {stage} is for {', '.join(_PLATFORMS[stage])}.")
    return name


def stages_of(name: str) -> list[str]:
    """A listing and, if it is a target's own, those that the target's compiler makes from it."""
    stage, colon, place = name.partition(":")
    return [name, *(f"{lower}{colon}{place}" for lower in _LOWER_STAGES.get(stage, ()))]


def every_listing(target: str) -> list[str]:
    """All that can be read for a target."""
    elsewhere = [f"stablehlo:{platform}" for platform in ("cuda", "rocm", "tpu")] * target.startswith("jax")
    return list(dict.fromkeys([*stages_of(known(target)), *elsewhere, "ir"]))


def title(name: str) -> str:
    stage, _, place = name.partition(":")
    return TITLES.get(stage, stage) + (f" for {place}" if place else "")


def listing(program: Program, name: str) -> str:
    if name == "ir":
        return printing.listing(program)
    stage, _, place = name.partition(":")
    return load_backend(_FAMILIES.get(stage, stage)).listing(program, stage, place)
