"""The few rates of a processor that change the best tiling, or the number of threads that pay.

`backends/numba/calibration.py` measures them. They are kept in the cache for each kind of processor. A busy
machine only ever lowers a rate, so the best of several measurements stands.
"""

import functools
import json
from dataclasses import asdict, dataclass

import numpy as np

from stencil_nb.system import machine
from stencil_nb.system.cache import cache_get, cache_put

_MOST_BELIEVED = 8
"""A rate is taken to be within this factor of the usual one."""


@dataclass(frozen=True)
class Rates:
    """For one core, in a second. The defaults are the usual rates: those of a 3 GHz core with AVX2."""

    arithmetic: float = 270e9
    """Operations on data in the first cache, each times the bytes of its result."""
    last_cache: float = 60e9
    memory: float = 18e9
    """Bytes read and written."""
    handovers: float = 15e6
    """Of a cache line from one thread to another that waits for it."""
    usable_cache: float = 0.4
    """No rate, but the share of the last cache that holds data. A virtual machine gets only a part.

    To plan for too much can halve the speed, and to plan for too little loses a few hundredths.
    """

    @property
    def handover_in_work(self) -> float:
        """How much arithmetic one takes the time of, as a multiple of the usual."""
        return min(max(self.arithmetic / self.handovers / (USUAL.arithmetic / USUAL.handovers), 0.5), 4)


USUAL = Rates()


def measurements() -> dict[str, list[float]]:
    """The best few of each rate that has been measured."""
    stored: dict[str, list[float]] = json.loads(cache_get(machine.processor(), "rates") or b"{}")
    return stored


@functools.cache
def known() -> Rates:
    found, rates = measurements(), asdict(USUAL)
    for name in rates.keys() & found.keys():
        rates[name] = min(max(*found[name], rates[name] / _MOST_BELIEVED), rates[name] * _MOST_BELIEVED)
    return Rates(**rates)


def remember(measured: dict[str, float]) -> None:
    found = measurements()
    found |= {name: sorted([*found.get(name, ()), rate])[-3:] for name, rate in measured.items()}
    cache_put(machine.processor(), "rates", json.dumps(found).encode())
    known.cache_clear()


def memory_bandwidth(threads: np.ndarray) -> np.ndarray:
    """Bytes a second. A few cores draw more than their share of it, but not all."""
    return known().memory * np.sqrt(threads / machine.processes_per_node())
