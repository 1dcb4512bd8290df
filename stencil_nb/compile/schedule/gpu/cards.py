"""A card as data: what it reports about itself, and the rates and latencies of its architecture.

The three cards here have their nominal sizes and rates, and the latencies are round estimates. None has been
measured. A real card's own report replaces all that it has.
"""

from dataclasses import dataclass, replace

MOST_THREADS = 1024
"""In a block, on any card."""


@dataclass(frozen=True)
class Properties:
    """The defaults are an H100's (SXM). Sizes are in bytes, and registers have 32 bits."""

    multiprocessors: int = 132
    threads_per_multiprocessor: int = 2048
    warp: int = 32
    blocks_per_multiprocessor: int = 32
    registers_per_multiprocessor: int = 65536
    shared_per_multiprocessor: int = 228 * 1024
    shared_per_block: int = 227 * 1024
    """The most that a kernel can ask for."""
    reserved_shared_per_block: int = 1024
    """What the driver adds to that."""
    l2_bytes: int = 50 << 20
    clock_hertz: float = 1.98e9
    memory_bandwidth: float = 3352e9
    """The peak in bytes a second, from the memory's clock and the width of its bus."""
    float32_to_float64: int = 2
    """The ratio of their peak rates."""
    has_cooperative_launch: bool = True
    has_shuffles: bool = True
    """CUDA's, among 32 lanes."""
    has_async_copies: bool = True
    float32_rate: int = 128
    """Of one multiprocessor, in operations a cycle."""
    memory_rate: int = 32
    """The same for shuffles, and for words of shared memory or of the L1 cache."""
    memory_latency: int = 660
    """In cycles, as the next is."""
    float64_latency: int = 8

    @property
    def float64_rate(self) -> float:
        return self.float32_rate / self.float32_to_float64


@dataclass(frozen=True)
class Card:
    architecture: str
    properties: Properties


_H100 = Properties()
_A100 = replace(
    _H100,
    multiprocessors=108,
    shared_per_multiprocessor=164 * 1024,
    shared_per_block=163 * 1024,
    l2_bytes=40 << 20,
    clock_hertz=1.41e9,
    memory_bandwidth=1555e9,
    float32_rate=64,
    memory_latency=570,
)
_T4 = replace(
    _H100,
    multiprocessors=40,
    threads_per_multiprocessor=1024,
    blocks_per_multiprocessor=16,
    shared_per_multiprocessor=64 * 1024,
    shared_per_block=64 * 1024,
    reserved_shared_per_block=0,
    l2_bytes=4 << 20,
    clock_hertz=1.59e9,
    memory_bandwidth=320e9,
    float32_to_float64=32,
    has_async_copies=False,
    float32_rate=64,
    memory_rate=16,
    memory_latency=450,
    float64_latency=48,
)
CARDS = {"T4": Card("sm_75", _T4), "A100": Card("sm_80", _A100), "H100": Card("sm_90", _H100)}


def typical_of(architecture: str) -> Properties:
    """Those of the newest card here that is no newer than `sm_86` or the like."""
    capability = int(architecture.removeprefix("sm_"))
    if capability < 80:
        return _T4
    return _A100 if capability == 80 else replace(_A100, float32_rate=128) if capability < 90 else _H100
