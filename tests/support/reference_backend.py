"""The IR's meaning, written with NumPy. It tests capture and the passes apart from any code generator."""

from typing import assert_never

import numpy as np

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.host_calls import attempt, bound, object_at
from stencil_nb.compile.backends.mirrors import new_array
from stencil_nb.compile.float_errors import RAISED, FloatError, recording_errors
from stencil_nb.compile.ir import nodes as ir


class FailedCheck(Exception):
    pass


class Machine:
    threads, compile_seconds, device, revision = 1, 0.0, None, None
    kernels = (KernelSummary("reference", (), ""),)

    def __init__(self, program):
        self.program = program

    def start(self, scalars, arrays, mirrors):
        return Launch(self.program, scalars, arrays)


def build(program, place, threads, fast_math, settings):
    return Machine(program)


class Launch:
    device_seconds = 0.0

    def __init__(self, program, scalars, arrays):
        self.program, self.final, self.interruption = program, True, None
        self.ended = self.abandoned = self.failed = self.stored = False
        self.values = {s: s.dtype.type(0) for s in program.outputs if isinstance(s, ir.Var)} | scalars
        self.objects, self.flags = {}, 0
        for buffer, ((array, *_), distance) in arrays.items():
            interface = {
                "data": (array.ctypes.data + distance, False),
                "shape": buffer.shape,
                "strides": tuple(stride * array.itemsize for stride in buffer.strides),
                "typestr": array.dtype.str,
                "version": 3,
            }
            self.values[buffer] = np.asarray(type("Memory", (), {"__array_interface__": interface})())
            self.objects[id(self.values[buffer])] = array
        self.moves = [(c.symbol, c.initial) for c in program.loop.carries] if program.loop else []

    def checkpoint(self):
        state = vars(self) | {"values": dict(self.values)}
        own = [a for s, a in self.values.items() if isinstance(s, ir.Buffer) and id(a) not in self.objects]
        saved = [(array, array.copy()) for array in own]

        def restore():
            vars(self).update(state)
            for array, contents in saved:
                array[...] = contents

        return restore

    def raise_flags(self, _, flags):
        self.flags |= flags & ~4

    def float_errors(self):
        flags, self.flags = self.flags, 0
        return FloatError(flags)

    def scalar(self, variable):
        return self.values[variable].item()

    def array(self, buffer):
        return self.objects.get(id(self.values[buffer]), self.values[buffer])

    def advance(self, counters, final, request):
        loop, counters = self.program.loop, counters[:3] if not final else counters
        if loop:
            self.values[loop.start] = np.int64(counters.start)
        for done, counter in enumerate(counters):
            self.final = self.stored = (
                final and counter == counters[-1]
            ) or not self.program.has_final_iteration
            try:
                if loop is None:
                    self.run(self.program.body)
                    return 1
                self.ended = not self.iteration(loop, counter, self.moves)
            except FailedCheck:
                self.abandoned = self.failed = True
                return done
            self.moves = [(carry.symbol, carry.following) for carry in loop.carries]
            if self.ended:
                break
        return done + 1

    def iteration(self, loop, counter, moves):
        self.values.update([(symbol, self.values[source]) for symbol, source in moves])
        self.values[loop.counter] = np.int64(counter)
        self.run(loop.body)
        return loop.proceed is None or self.values[loop.proceed]

    def run(self, block):
        with np.errstate(all="call", under="ignore", call=self.raise_flags):
            for statement in block:
                self.execute(statement)

    def execute(self, statement):
        match statement:
            case ir.Allocate(buffer):
                self.values[buffer] = new_array(buffer)
            case ir.Assign(target, value, shape, _, final_only):
                if self.final or not final_only:
                    result = np.broadcast_to(self.evaluate(value, shape), shape).copy()
                    self.values[target.buffer][self.locate(target, shape)] = result
            case ir.Reduce(result, op, value, shape, _, kept):
                elements = np.broadcast_to(self.evaluate(value, shape), shape)
                total = getattr(np, op).reduce(elements, tuple(range(kept, len(shape))), result.dtype)
                if kept:
                    self.values[result.buffer][self.locate(result, shape[:kept])] = total
                else:
                    self.values[result] = total
            case ir.Let(variable, value):
                self.values[variable] = self.evaluate(value, ())[()]
            case ir.Call(result, routine, arguments, succeeded):
                operands = [
                    self.values[a] if isinstance(a, ir.Buffer) else object_at(self.values[a])
                    for a in arguments
                ]
                context = recording_errors()
                has_succeeded = context.run(attempt, bound(routine, self.values[result], operands))
                self.flags |= context.get(RAISED, 0)
                assert has_succeeded or succeeded
                self.values[succeeded] = np.bool(has_succeeded)
            case ir.Alias(buffer, source):
                self.values[buffer] = self.values[source]
            case ir.Check(condition):
                if not self.evaluate(condition, ()):
                    raise FailedCheck
            case ir.If(condition, then, otherwise):
                self.run(then if self.evaluate(condition, ()) else otherwise)
            case ir.Loop(_, start, stop, step, carries):
                moves = [(carry.symbol, carry.initial) for carry in carries]
                for counter in range(
                    self.evaluate(start, ()), self.evaluate(stop, ()) if stop else 2**61, step
                ):
                    if not self.iteration(statement, counter, moves):
                        break
                    moves = [(carry.symbol, carry.following) for carry in carries]
            case _:
                assert_never(statement)

    def locate(self, access, shape):
        where = tuple(np.broadcast_to(self.index(index, shape), shape) for index in access.indices)
        assert all((index >= 0).all() for index in where)
        return where

    def index(self, index, shape):
        total = np.int64(index.offset)
        for atom, coefficient in index.terms:
            match atom:
                case ir.Axis(number):
                    value = np.indices(shape, sparse=True)[number]
                case ir.Wrap(inner, period):
                    value = self.index(inner, shape) % period
                case ir.Lookup(source, period):
                    value = self.evaluate(source, shape).astype(np.int64)
                    value = np.where((-period <= value) & (value < period), value % period, 0)
                case _:
                    value = self.values[atom]
            total = total + coefficient * value
        return total

    def evaluate(self, expr, shape):
        match expr:
            case ir.Const(value, dtype):
                result = dtype.type(value)
            case ir.Access(buffer):
                result = self.values[buffer][self.locate(expr, shape)]
            case ir.Position(index):
                result = self.index(index, shape)
            case ir.Op("complex", (real, imaginary), dtype):
                parts = np.broadcast_arrays(self.evaluate(real, shape), self.evaluate(imaginary, shape))
                result = np.stack(parts, -1).astype(np.finfo(dtype).dtype, order="C").view(dtype)[..., 0]
            case ir.Op("cast", (value,), dtype):
                result = self.evaluate(value, shape).astype(dtype)
            case ir.Op(name, args):
                result = getattr(np, name)(*(self.evaluate(argument, shape) for argument in args))
            case _:
                result = self.values[expr]
        assert result.dtype == expr.dtype, expr
        return np.asarray(result)
