"""Ranks as threads, each on the reference back end. It tests the decomposition apart from MPI and Numba."""

import collections
import concurrent.futures
import functools
import math
import operator
import queue

import numpy as np
from support import reference_backend, verifying
from support.thread_communicator import Communicator

from stencil_nb.compile import boxes
from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.host_calls import bound, object_at
from stencil_nb.compile.backends.mirrors import Mirror
from stencil_nb.compile.backends.mpi.algebra import collective
from stencil_nb.compile.distribute.decomposition import Decomposition
from stencil_nb.compile.distribute.exchange_plan import ExchangePlan
from stencil_nb.compile.distribute.partition import NotDistributable
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.verify import Malformed, verify


class Backend:
    def __init__(self, *grid):
        self.grid, self.machines, self.refusals = grid, [], []

    def build(self, program, place, threads, fast_math, settings):
        try:
            self.machines.append(Machine(program, self.grid, settings))
        except NotDistributable as reason:
            self.refusals += [str(reason)] * walk.does_array_work(program.body)
            return reference_backend.Machine(program)
        return self.machines[-1]


class Machine(reference_backend.Machine):
    kernels = (KernelSummary("ranks", (), ""),)

    def __init__(self, program, grid, settings):
        self.program, self.decomposition, ranks = (
            program,
            Decomposition(program, grid, settings),
            math.prod(grid),
        )
        receive_sets = [self.decomposition.receive_sets(rank) for rank in range(ranks)]
        self.programs = [self.decomposition.program_of(rank, receive_sets) for rank in range(ranks)]
        self.sent = []
        """The tag, the receiver and the bytes of each message of an exchange."""
        for rank, own in enumerate(self.programs):
            try:
                verify(own.program, (ir.Communicate,))
                if own.epilogue:
                    verify(own.epilogue.program)
            except Malformed as fault:
                verifying.faults.append(f"in the program of rank {rank}: {fault}")
                raise

    def start(self, scalars, arrays, mirrors):
        return Launch(self, scalars, arrays)


class Rank(reference_backend.Launch):
    def __init__(self, number, machine, scalars, wholes, post):
        self.number, self.own, self.post, self.count = (
            number,
            machine.programs[number],
            post,
            len(machine.programs),
        )
        self.decomposition, self.sent = machine.decomposition, machine.sent
        self.communicator = Communicator(number, self.count, post)
        super().__init__(self.own.program, scalars, {})
        self.values |= self.own.tables | {ring: np.zeros(ring.shape, ring.dtype) for ring in self.own.rings}
        self.collectives = {f: functools.partial(self.call, plan) for f, plan in self.own.calls.items()}
        self.values |= {function: id(call) for function, call in self.collectives.items()}
        if self.own.epilogue:
            self.values |= {output: output.dtype.type(0) for output in self.own.epilogue.program.outputs}
        for buffer, whole in wholes.items():
            local, layout = self.own.buffers[buffer], self.own.layouts.get(buffer)
            self.execute(ir.Allocate(local))
            if layout:
                self.values[local][boxes.key(layout.local_block)] = whole[boxes.key(layout.owned)]
            else:
                self.values[local][...] = whole
        self.inputs = {id(self.values[self.own.buffers[buffer]]): buffer for buffer in wholes}
        self.kept = [self.values[self.own.buffers[buffer]] for buffer in wholes]
        self.fresh_for = (
            {self.program.loop.refresh: self.program.loop.refresh.iterations}
            if self.program.loop and self.program.loop.refresh
            else {}
        )

    def segment(self, segment):
        memory = self.values.get(segment.buffer)
        return None if memory is None else memory[boxes.key(segment.local)]

    def exchange(self, plan):
        for segment in plan.sends:
            sent = self.segment(segment)
            self.post[self.number, segment.peer].put(
                (plan.tag, segment.box, None if sent is None else sent.copy())
            )
        for peer in {segment.peer for segment in plan.sends}:
            self.sent.append(
                (
                    plan.tag,
                    peer,
                    sum(
                        self.segment(s).nbytes
                        for s in plan.sends
                        if s.peer == peer and s.buffer in self.values
                    ),
                )
            )
        for segment in plan.receives:
            tag, numbers, values = self.post[segment.peer, self.number].get(timeout=20)
            assert (tag, numbers) == (plan.tag, segment.box)
            if values is not None:
                self.segment(segment)[...] = values

    def allreduce(self, view, tag):
        for peer in range(self.count):
            self.post[self.number, peer].put((tag, view.copy()))
        tags, copies = zip(
            *(self.post[peer, self.number].get(timeout=20) for peer in range(self.count)), strict=True
        )
        assert set(tags) == {tag}
        bits = np.bitwise_or.reduce([copy.reshape(-1).view(np.uint8) for copy in copies])
        view[...] = bits.view(view.dtype).reshape(view.shape)

    def call(self, plan, *buffers):
        """For a sparse matrix, every rank gathers the arrays and makes the whole call."""
        if not plan.objects:
            return collective(plan, self.communicator, [], 64)(*buffers)
        wholes = [np.zeros(operand.shape, operand.dtype) for operand in plan.operands]
        blocks = [boxes.key(each.distribution.box(each.shape, self.number)) for each in plan.operands]
        for k, operand in list(enumerate(plan.operands))[1:]:
            wholes[k][blocks[k]] = buffers[k][boxes.key(operand.local)]
            self.allreduce(wholes[k], "call")
        objects = [object_at(self.values[each]) for each in plan.objects]
        bound(plan.routine, wholes[0], [*objects, *wholes[1:]])()
        buffers[0][boxes.key(plan.operands[0].local)] = wholes[0][blocks[0]]

    def iteration(self, loop, counter, moves):
        self.values.update([(symbol, self.values[source]) for symbol, source in moves])
        if loop.refresh:
            if not self.fresh_for.get(loop.refresh):
                self.execute(loop.refresh)
                self.fresh_for[loop.refresh] = loop.refresh.iterations
            self.fresh_for[loop.refresh] -= 1
        return super().iteration(loop, counter, [])

    def execute(self, statement):
        match statement:
            case ir.Communicate() if isinstance(plan := self.own.messages[statement], ExchangePlan):
                self.exchange(plan)
            case ir.Communicate(buffers):
                for buffer, box in plan.others_parts:
                    self.values[buffer][boxes.key(box)] = 0
                for buffer in buffers:
                    self.allreduce(self.values[buffer], plan.tag)
            case ir.Loop():
                self.fresh_for.pop(statement.refresh, None)
                super().execute(statement)
            case ir.Allocate(buffer):
                super().execute(statement)
                self.values[buffer][...] = np.array(77).astype(buffer.dtype)  # Not what a right answer holds.
            case _:
                super().execute(statement)

    def advance(self, counters, final, request):
        if epilogue := self.own.epilogue:
            counters, final = counters[: epilogue.slots], final and len(counters) <= epilogue.slots
        done = super().advance(counters, final, request)
        if epilogue:
            for ring in epilogue.rings:
                self.allreduce(self.values[ring], "ring")
            for counter in counters[:done]:
                super().iteration(epilogue.program.loop, counter, [])
            for ring in epilogue.rings:
                self.values[ring][...] = 0
        for record in self.decomposition.records:
            if box := self.decomposition.recorded(record, counters[: done + 1]):
                self.allreduce(self.values[self.own.buffers[record]][boxes.key(box)], "record")
        return done

    def checkpoint(self):
        fresh_for, restore, copies = dict(self.fresh_for), super().checkpoint(), [a.copy() for a in self.kept]

        def restore_all():
            restore()
            self.fresh_for = fresh_for
            for array, copy in zip(self.kept, copies, strict=True):
                array[...] = copy

        return restore_all


class Launch:
    """The arrays are gathered after every call."""

    device_seconds, interruption = 0.0, None

    def __init__(self, machine, scalars, arrays):
        self.partition, self.home = (
            machine.decomposition.partition,
            reference_backend.Launch(machine.program, scalars, arrays),
        )
        # The buffer of several views can reach past their memory, so it is never copied in place.
        self.mirrors = {b: Mirror(b, arrays[b], self) for b in arrays if b in machine.program.inputs}
        self.wholes = wholes = {
            buffer: mirror.contents().transpose(np.argsort(ir.memory_order(buffer)))
            for buffer, mirror in self.mirrors.items()
        }
        count = len(machine.programs)
        post = collections.defaultdict(
            queue.SimpleQueue, {(a, b): queue.SimpleQueue() for a in range(count) for b in range(count)}
        )
        self.ranks = [Rank(number, machine, scalars, wholes, post) for number in range(count)]
        self.on_all(lambda rank: rank.exchange(rank.own.initial_exchange))
        self.results = {}

    def __getattr__(self, name):
        (agreed,) = {getattr(rank, name) for rank in self.ranks}
        return agreed

    def on_all(self, function):
        with concurrent.futures.ThreadPoolExecutor(len(self.ranks)) as pool:
            return list(pool.map(function, self.ranks))

    def gather(self, buffer, memories, whole):
        for rank, memory in zip(self.ranks, memories, strict=True):
            if layout := rank.own.layouts.get(buffer):
                whole[boxes.key(layout.owned)] = memory[boxes.key(layout.local_block)]
            else:
                np.testing.assert_array_equal(memory, memories[0])
                whole[...] = memory

    def advance(self, counters, final, request):
        (iterations,) = set(self.on_all(lambda rank: rank.advance(counters, final, request)))
        for number, buffer in enumerate(self.ranks[0].inputs.values()):
            if self.partition.is_written(buffer) and not self.failed:
                self.gather(buffer, [rank.kept[number] for rank in self.ranks], self.wholes[buffer])
                self.mirrors[buffer].data = self.wholes[buffer].transpose(ir.memory_order(buffer))
                self.mirrors[buffer].download()
        return iterations

    def download(self, data, array):
        array[...] = data

    def checkpoint(self):
        restores = [rank.checkpoint() for rank in self.ranks]
        return lambda: [restore() for restore in restores]

    def float_errors(self):
        return functools.reduce(operator.or_, [rank.float_errors() for rank in self.ranks])

    def scalar(self, variable):
        values = [rank.scalar(variable) for rank in self.ranks]
        np.testing.assert_array_equal(values, values[0])
        return values[0]

    def array(self, buffer):
        memories = [rank.values[rank.own.buffers[buffer]] for rank in self.ranks]
        if source := self.ranks[0].inputs.get(id(memories[0])):
            return self.home.array(source)
        self.home.execute(ir.Allocate(buffer))
        _, whole = self.results.setdefault(id(memories[0]), (memories[0], self.home.values[buffer]))
        self.gather(buffer, memories, whole)
        return whole
