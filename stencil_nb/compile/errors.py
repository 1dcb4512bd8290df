"""Why code does not compile, as data."""

import linecache
import textwrap
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Span:
    """A range of the user's source. Columns count UTF-8 bytes, as Python's do."""

    filename: str
    line: int
    column: int = 0
    end_line: int = 0
    end_column: int = 0

    def __hash__(self) -> int:
        """Loops count their iterations by span, so this is quick."""
        return self.line << 12 ^ self.column

    @property
    def text(self) -> str:
        """The lines that the span touches, joined and cut to fit one line."""
        return textwrap.shorten(" ".join(self.lines()), 120, placeholder=" ...")

    def lines(self) -> list[str]:
        whole = linecache.getlines(self.filename)[self.line - 1 : max(self.end_line, self.line)]
        return textwrap.dedent("".join(whole)).removesuffix("\n").split("\n")

    def excerpt(self) -> str:
        """The first line, indented, with the span marked beneath it."""
        whole = linecache.getline(self.filename, self.line).rstrip()
        raw = whole.encode()
        indent = len(whole) - len(whole.lstrip())
        start = len(raw[: self.column].decode())
        stop = len(raw[: self.end_column].decode()) if self.end_line == self.line else len(whole)
        return f"    {whole[indent:]}\n    {' ' * (start - indent)}{'^' * (stop - start)}"


class Reason(str):
    """Why code does not compile, where the user can do something about that."""

    remedy: str

    def __new__(cls, text: str, remedy: str = "") -> Self:
        reason = super().__new__(cls, text)
        reason.remedy = remedy
        return reason


class Decline(Exception):
    """The compiler leaves this code to Python."""

    def __init__(self, reason: str, span: Span | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.span = span


class WouldRaise(Decline):
    """The code raises an exception, which Python and NumPy should raise themselves."""

    def __init__(self, error: BaseException | str) -> None:
        super().__init__(f"it raises {error if isinstance(error, str) else type(error).__name__}")
        self.detail = "" if isinstance(error, str) else str(error)


class UnsupportedAttribute(Decline):
    """An attribute that does not compile. If it was about to be called, the message names the whole call."""

    def __init__(self, name: str, owner: str) -> None:
        super().__init__(f".{name} of {owner} has no compiled form")
        self.name = name


class UnsupportedArgument(Decline):
    """A handler does not know the name that it was called by, so its caller words the message again."""

    def __init__(self, given: str, remedy: str = "") -> None:
        self.given, self._remedy = given, remedy
        super().__init__(self.reason_for("it"))

    def reason_for(self, name: str) -> str:
        text = f"{name} is given {self.given}"
        return Reason(text, self._remedy) if self._remedy else text


class LeftToBlas(Decline):
    """A product that BLAS computes faster than compiled code would. That is a choice, and not a fallback."""

    def __init__(self) -> None:
        super().__init__("a large product is faster there than compiled")


class CompileError(Exception):
    """Under `strict`, array work would have run in NumPy. Or `to_jax` met a line that does not compile."""

    def __init__(
        self,
        reason: str,
        span: Span,
        problem: str = "would run in NumPy",
        advice: str = "Without strict, it runs in NumPy and the lines around it compile.",
    ) -> None:
        super().__init__(reason, span, problem, advice)
        self.reason = reason
        self.line = span.line
        self._message = f"line {span.line} {problem}: {reason}.\n{span.excerpt()}\n{advice}"

    def __str__(self) -> str:
        return self._message


class TargetError(ValueError):
    """The target cannot do what is asked, and running it anywhere else would be a silent substitute."""


class OutOfThreads(MemoryError):
    """The system will start no more threads."""


class OutOfDeviceMemory(TargetError, MemoryError):
    def __init__(self, device: str, needed: int, free: int) -> None:
        super().__init__(device, needed, free)

    def __str__(self) -> str:
        device, needed, free = self.args
        return (
            f"the GPU ({device}) is out of memory: this code needs {needed:,} bytes, and {free:,} are free. "
            "Your arrays are intact. Use a smaller grid, float32, or another target."
        )


class RankError(TargetError):
    """A rank has died or failed, or the ranks could not be started."""


class RanksInterrupted(KeyboardInterrupt, RankError):
    """An interrupt that could not wait has ended the ranks."""
