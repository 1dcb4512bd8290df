"""Which hardware there is. CuPy is slow to import, so it is imported only where it is needed."""

import functools
import importlib.util
import os
import shutil
import sys

from stencil_nb.compile.backends.cuda.devices.protocol import Hardware
from stencil_nb.compile.schedule.gpu.cards import Properties, typical_of

EMULATED = "emulated"
INSTALL = 'run `pip install "cupy-cuda13x[ctk]"`, or the build for your CUDA or ROCm'
_DEFAULT_ARCHITECTURE = "sm_90"


def cpp_compiler() -> str | None:
    return next(filter(None, map(shutil.which, (os.environ.get("CXX", ""), "g++", "clang++"))), None)


def obstacle(place: str) -> str:
    """Why CUDA code cannot run there, or nothing. No place means CuPy's current device."""
    if place == EMULATED:
        if sys.platform == "win32":
            return "the emulator needs Linux or macOS"
        return "" if cpp_compiler() else "the emulator needs a C++ compiler: install g++ or clang++"
    if not importlib.util.find_spec("cupy"):
        return f"CuPy is not installed: {INSTALL}"
    try:
        count = gpu_count()
    except (ImportError, RuntimeError) as error:
        return f"CuPy finds no GPU ({' '.join(str(error).split())[:200]})"
    return "" if int(place or 0) < count else f"CuPy finds {count} GPU{'s' * (count != 1)}, numbered from 0"


def gpu_count() -> int:
    from stencil_nb.compile.backends.cuda.devices import gpu

    return gpu.device_count()


def take_gpu(number: int) -> Hardware:
    """Make it current before any use. Otherwise CuPy goes back to GPU 0, and so makes a context there."""
    from stencil_nb.compile.backends.cuda.devices import gpu

    gpu.use_device(number)
    return gpu.gpu(number)


def hardware(place: str) -> Hardware:
    if place == EMULATED:
        return _emulator()
    from stencil_nb.compile.backends.cuda.devices import gpu

    return gpu.gpu(int(place) if place else gpu.current_device())


@functools.cache
def _emulator() -> Hardware:
    from stencil_nb.compile.backends.cuda.devices.emulator import Emulator

    return Emulator(cpp_compiler() or "")


def architecture(place: str) -> str:
    """What to compile a listing for: the one that is named, or the GPU's, or else an H100's."""
    if place.startswith("sm_"):
        return place
    return _DEFAULT_ARCHITECTURE if place == EMULATED or obstacle(place) else hardware(place).architecture


def properties(place: str) -> Properties:
    """Of the card that a listing is for."""
    is_here = not (place.startswith("sm_") or obstacle(place))
    return hardware(place).properties if is_here else typical_of(architecture(place))
