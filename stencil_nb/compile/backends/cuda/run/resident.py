"""Launch the resident kernel, for a bounded number of turns at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stencil_nb.compile.backends.batch_size import BatchSize
from stencil_nb.compile.backends.cuda.codegen.module import Module
from stencil_nb.compile.backends.cuda.codegen.resident import NAME, TURNS
from stencil_nb.compile.backends.cuda.devices.protocol import Call, Hardware, Memory
from stencil_nb.compile.backends.cuda.run.graphs import Replay
from stencil_nb.compile.ir.cost import block_work
from stencil_nb.compile.schedule.gpu.resident import RESIDENT_THREADS

TURN_WORK = 40_000_000
"""What a turn is taken to cost until one is timed, in additions. The first launch then has about 60."""
_ENOUGH_TO_TIME = 256
"""In a launch of fewer turns, the launch itself would show."""
_MOST_EMULATED_BLOCKS = 5
"""Emulation keeps a stack for each thread of a cooperative launch, and is slow if they outgrow the cache."""


class Pace:
    """How many blocks and turns a launch gets. The first long launches try each number of blocks once."""

    def __init__(self, module: Module, hardware: Hardware, functions: dict[str, Any]) -> None:
        program, self._plan = module.program, module.resident_plan
        work = block_work(program.loop.body if program.loop else program.body)
        self._turns = BatchSize(work // self._plan.turns + TURN_WORK)
        room = hardware.resident_blocks(functions[NAME], RESIDENT_THREADS)  # Less on a card that is shared.
        self.counts = tuple(dict.fromkeys(max(min(blocks, room), 1) for blocks in self._plan.block_counts))
        if not hardware.has_true_clock:
            self.counts = (min(self.counts[0], _MOST_EMULATED_BLOCKS),)
        self._seconds_a_turn: dict[int, float] = {}

    @property
    def blocks(self) -> int:
        untried = [blocks for blocks in self.counts if blocks not in self._seconds_a_turn]
        return untried[0] if untried else min(self._seconds_a_turn, key=self._seconds_a_turn.__getitem__)

    @property
    def most_turns(self) -> int:
        """Twice what a batch of iterations is meant to take, so that a batch is one launch."""
        return min(2 * self._turns.iterations() + 1, 1 << 30)

    def record(self, blocks: int, turns: int, seconds: float) -> None:
        self._turns.record(turns, seconds)
        if turns >= _ENOUGH_TO_TIME:
            self._seconds_a_turn.setdefault(blocks, seconds / turns)

    @property
    def schedule(self) -> str:
        counts, blocks = self.counts, self.blocks
        is_timed = 1 < len(counts) == len(self._seconds_a_turn)
        blocks = blocks if is_timed else counts[0]
        place = "one block" if blocks == 1 else f"{blocks} blocks with a grid barrier"
        timing = f", which beat {sum(counts) - blocks} by timing" * is_timed
        return f"resident=on, {self._plan.reason}: many trips in each launch, on {place}{timing}"


class Residence(Replay):
    """In place of a queue of guesses, one launch that goes on for as long as it may."""

    def __init__(self, module: Module, hardware: Hardware, functions: dict[str, Any], pace: Pace) -> None:
        super().__init__(module, hardware, functions)
        assert module.resident
        self._pace, self._blocks = pace, 0
        self._tables: dict[int, Memory] = {n: hardware.upload(module.resident.table(n)) for n in pace.counts}
        self._arrivals = hardware.upload(np.zeros(1, np.uint32))

    def queue_until_a_call(self, phase: int, laps: int = 1) -> None:
        self._blocks = blocks = self._pace.blocks
        addresses = (np.uint64(each.address) for each in (self.state, self._tables[blocks], self._arrivals))
        arguments: tuple[np.integer, ...] = *addresses, np.int32(self._pace.most_turns)
        kernel = self._functions[NAME]
        self._hardware.launch([Call(kernel, blocks, RESIDENT_THREADS, arguments, is_cooperative=blocks > 1)])

    def queue_past_a_wait(self, phase: int, laps: int) -> None:
        """The kernel goes on from whichever phase has the turn, so the host has to look first."""

    def queue(self, phase: int, iterations: int) -> None:
        self.queue_until_a_call(phase)

    def note(self, before: Mapping[Any, Any], after: Mapping[Any, Any], seconds: float) -> None:
        if (turns := after[TURNS] - before[TURNS]) and seconds:
            self._pace.record(self._blocks, turns, seconds)
