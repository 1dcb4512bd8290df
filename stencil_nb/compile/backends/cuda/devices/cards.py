"""What a card reports about itself, and what three common ones do."""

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
    registers_per_block: int = 65536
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
)
CARDS = {"T4": Card("sm_75", _T4), "A100": Card("sm_80", _A100), "H100": Card("sm_90", _H100)}
