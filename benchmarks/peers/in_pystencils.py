"""pystencils kernels with OpenMP, for fixed shapes. A trial decides whether to vectorise and to block.

Version 2.0 accepts the options for aligned and non-temporal stores, but emits neither.
"""

import itertools

import pystencils as ps
from harness import Contender

from peers.openmp import THREADS, pinned
from peers.tuning import quickest, staggered


def compiled(assignment, vectorise, blocking):
    config = ps.CreateKernelConfig(target=ps.Target.CurrentCPU)
    config.cpu.openmp.enable, config.cpu.openmp.num_threads = True, THREADS
    config.cpu.vectorize.enable = config.cpu.vectorize.assume_inner_stride_one = vectorise
    config.cpu.loop_blocking = blocking
    return ps.create_kernel(assignment, config).compile()


def stepping(update, start, field, fixed=(), blockings=(None,), boundary=lambda new: None):
    """`update` takes the field and those in `fixed`, and gives a cell's next value."""
    copies = staggered(start[name] for name in (field, field, *fixed))
    buffers, others = copies[:2], dict(zip(fixed, copies[2:], strict=True))
    now, new, *rest = map(ps.Field.create_from_numpy_array, ("now", "new", *fixed), copies)
    assignment = ps.Assignment(new.center, update(now, *rest))

    def steps(kernel, count):
        now, new = buffers
        for _ in range(count):
            kernel(now=now, new=new, **others)
            boundary(new)
            now, new = new, now
        return now

    kernel = quickest(
        [compiled(assignment, *each) for each in itertools.product((False, True), blockings)], steps
    )

    def run(v, stopwatch):
        for buffer in buffers:
            buffer[...] = v[field]
        with pinned(), stopwatch:
            v[field] = steps(kernel, v["nt"])

    return Contender(run)


def jacobi2d(start):
    def insulate(u):
        u[1:-1, 0] = u[1:-1, 1]

    return stepping(lambda u: 0.25 * (u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1]), start, "u", boundary=insulate)


def heat3d(start):
    def update(T, Ci):
        around = sum(T.neighbor(axis, side) for axis in range(3) for side in (-1, 1))
        return T.center + start["c"] * Ci.center * (around - 6 * T.center)

    return stepping(update, start, "T", ["Ci"], blockings=(None, (32, 32, None)))
