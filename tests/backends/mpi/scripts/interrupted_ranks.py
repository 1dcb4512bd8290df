"""Run under `mpiexec` by `test_distributed.py`. Each rank is interrupted later than the one before."""

import os
import signal
import threading

import pytest

import stencil_nb
from stencil_nb import distributed


@stencil_nb.stencil
def count(u, v, steps, period, started):
    for n in range(steps):
        u += 1
        if n % period == 0 and distributed.rank() == 0:
            log.append(n)
        if n == 3:
            started()
        v += 1


def interrupt_soon():
    threading.Timer(0.05 + 0.1 * distributed.rank(), os.kill, [os.getpid(), signal.SIGINT]).start()


for period in (1, 1000, 10**9):
    u, v, log = distributed.zeros((8, 4)), distributed.zeros((8, 4)), []
    with pytest.raises(KeyboardInterrupt):
        count(u, v, 10**12, period, interrupt_soon)
    values = {*distributed.gather(u, None).flat, *distributed.gather(v, None).flat}
    if distributed.rank() == 0:
        print("whole" if len(values) == 1 else values)
