"""What someone who tunes a peer does around its loops."""

import math
import timeit

import numpy as np

from peers.openmp import pinned

PAGE, STAGGER = 4096, 9 * 64
TRIAL_STEPS = 6


def staggered(arrays, aligned_cell=1):
    """Copies that start at different places in a page, each with this cell at the start of a cache line.

    NumPy puts all large arrays at the same place in a page, where they compete for the same cache sets.
    """
    copies = []
    for number, array in enumerate(arrays):
        memory = np.empty(array.nbytes + PAGE, np.uint8)
        start = (number * STAGGER - aligned_cell * array.itemsize - memory.ctypes.data) % PAGE
        copies.append(memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape))
        copies[-1][...] = array
    return copies


def quickest(candidates, run):
    """The candidate for which `run(candidate, steps)` takes least, in interleaved trials."""
    best = [math.inf] * len(candidates)
    with pinned():
        for _ in range(3):
            for place, candidate in enumerate(candidates):
                seconds = timeit.timeit(lambda candidate=candidate: run(candidate, TRIAL_STEPS), number=1)
                best[place] = min(best[place], seconds)
    return candidates[np.argmin(best)]
