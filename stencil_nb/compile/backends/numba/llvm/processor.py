"""The processor that code is made for."""

import functools
import os
from dataclasses import dataclass
from functools import cached_property

from llvmlite import binding

_ALWAYS_FUSED = ("aarch64", "arm64", "powerpc64", "ppc64", "s390x")


@dataclass(frozen=True)
class Processor:
    """In LLVM's terms."""

    triple: str
    name: str
    features: str

    @cached_property
    def _enabled(self) -> set[str]:
        return {feature[1:] for feature in self.features.split(",") if feature.startswith("+")}

    @cached_property
    def vector_bytes(self) -> int:
        """As in LLVM, Intel's processors keep to half of AVX-512's width, which can lower their clock."""
        if "avx512f" in self._enabled and self.name.startswith("znver"):
            return 64
        return 32 if "avx" in self._enabled else 16

    @cached_property
    def has_masks(self) -> bool:
        """Whether it loads and stores a part of a vector about as fast as a whole one."""
        return {"avx512vl", "avx512bw"} <= self._enabled

    @property
    def streams_stores(self) -> bool:
        """Whether stores past the cache are known to gain: a vector is then a whole cache line."""
        return self.vector_bytes == 64

    @cached_property
    def is_fused(self) -> bool:
        """Whether it multiplies and adds in one rounding."""
        return self.triple.startswith(_ALWAYS_FUSED) or "fma" in self._enabled


@functools.cache
def host() -> Processor:
    """This machine's, unless Numba's variables name another."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        try:
            features = "" if name == "generic" else binding.get_host_cpu_features().flatten()
        except RuntimeError:  # On some systems LLVM goes by the name alone.
            features = ""
    return Processor(binding.get_process_triple(), name or binding.get_host_cpu_name(), features)
