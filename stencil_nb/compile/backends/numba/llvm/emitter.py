"""The text of one LLVM function. Text is many times faster to make than llvmlite's objects."""

import contextlib
import itertools
from collections.abc import Iterator

from stencil_nb.compile.backends.numba.llvm.processor import Processor


class Stream:
    """Basic blocks that follow one another."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.lines: list[str] = []
        self.loaded: dict[str, str] = {}
        """What each variable is known to hold in the present block."""
        self._numbers = numbers
        self._computed: dict[str, str] = {}

    def add(self, instruction: str) -> None:
        self.lines.append(instruction)

    def result(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """The result of an instruction that depends on its operands alone, and so need not be repeated."""
        if (name := self._computed.get(instruction)) is None:
            name = self._computed[instruction] = f"%v{next(self._numbers)}"
            self.lines.append(f"{name} = {instruction}")
        return name

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.loaded.clear()

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def go_on_at(self, label: str) -> None:
        self.jump(label)
        self.begin(label)

    def branch(self, condition: str, if_true: str, if_false: str) -> None:
        self.lines.append(f"br i1 {condition}, label %{if_true}, label %{if_false}")

    def leave_unless(self, condition: str, label: str) -> None:
        following = self.label()
        self.branch(condition, following, label)
        self.begin(following)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Around code that may be passed over, whose results must not be used afterwards."""
        known = len(self._computed)
        yield
        while len(self._computed) > known:
            self._computed.popitem()

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        after = self.label()
        self.leave_unless(condition, after)
        with self.scope():
            yield
        self.go_on_at(after)


class Emitter:
    def __init__(self, processor: Processor, fast_math: bool) -> None:
        self.processor, self.fast_math = processor, fast_math
        self._numbers = itertools.count()
        self._frame, self.main = self.new_stream(), self.new_stream()
        self.body = self.main
        """In a vector loop: where the instructions go that differ from element to element.

        The others go to `main`, ahead of the loop. That is all there is to hoisting invariants.
        """
        self.made: list[int] = []
        """The item size of each value that differs from element to element."""
        self.declarations: dict[str, None] = {}

    def new_stream(self) -> Stream:
        return Stream(self._numbers)

    def stream(self, lanes: int) -> Stream:
        return self.body if lanes else self.main

    def reserve(self, kind: str) -> str:
        """The address of some memory on the stack."""
        return self._frame.result(f"alloca {kind}")

    def module(self, name: str, parameters: list[str]) -> str:
        # The C library's copy can be five times slower than a plain loop on rows that are out of line.
        attributes = f'nounwind "no-builtins" "min-legal-vector-width"="{8 * self.processor.vector_bytes}"'
        head = f"define void @{name}({', '.join(parameters)}) {attributes} {{"
        return "\n".join(
            [*self.declarations, head, *self._frame.lines, *self.main.lines, "ret void", "}", ""]
        )
