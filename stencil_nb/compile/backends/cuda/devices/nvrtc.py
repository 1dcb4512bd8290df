"""NVIDIA's compiler, which needs no GPU."""

import functools
import importlib.util
import re
from dataclasses import dataclass
from typing import Any

from stencil_nb.compile.backends.cuda.availability import INSTALL
from stencil_nb.compile.errors import TargetError
from stencil_nb.system.cache import cached

_USAGE = re.compile(
    r"entry function '(\w+)'.*?(\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) registers",
    re.DOTALL,
)


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    usage: dict[str, tuple[int, int]]
    """For each kernel: its registers, and the bytes that it spills."""


@functools.cache
def _library() -> Any:
    if not importlib.util.find_spec("cupy"):
        raise TargetError(f"NVRTC is called through CuPy, which is not installed: {INSTALL}")
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        raise TargetError(f"NVRTC cannot be loaded: {INSTALL}") from error
    return nvrtc


@functools.lru_cache(maxsize=8)
def compile_source(source: str, architecture: str, fast_math: bool = False) -> Compiled:
    nvrtc = _library()
    options = [f"--gpu-architecture={architecture}", "--std=c++17", "--ptxas-options=-v"]
    options += ["--fmad=true", "--prec-div=false", "--prec-sqrt=false"] if fast_math else ["--fmad=false"]
    program = nvrtc.createProgram(source, "stencil.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        found = _USAGE.findall(nvrtc.getProgramLog(program))
        usage = {
            name: (int(registers), int(stored) + int(loaded)) for name, stored, loaded, registers in found
        }
        return Compiled(nvrtc.getCUBIN(program), nvrtc.getPTX(program).decode().rstrip("\0"), usage)
    except nvrtc.NVRTCError:
        raise TargetError(
            f"NVRTC cannot compile for {architecture}: {nvrtc.getProgramLog(program)}"
        ) from None
    finally:
        nvrtc.destroyProgram(program)


def cubin(source: str, architecture: str, fast_math: bool) -> bytes:
    key = _library().getVersion(), architecture, fast_math, source
    return cached(key, "cubin", lambda: compile_source(source, architecture, fast_math).cubin)


def spills(source: str, architecture: str, fast_math: bool = False) -> bool:
    """One that does not is then in the cache, ready to load."""

    def verdict() -> bytes:
        usage = compile_source(source, architecture, fast_math).usage
        if any(spilled for _, spilled in usage.values()):
            return b"spills"
        cubin(source, architecture, fast_math)
        return b"fits"

    return (
        cached((_library().getVersion(), architecture, fast_math, source), "registers", verdict) == b"spills"
    )


def annotated_ptx(source: str, architecture: str) -> str:
    compiled = compile_source(source, architecture, False)
    usage = (
        f"// {name}: {registers} registers, {spilled} bytes spilled"
        for name, (registers, spilled) in sorted(compiled.usage.items())
    )
    return "\n".join([f"// PTX for {architecture}", *usage, compiled.ptx])
