"""What a run did: its times, its kernels, and what stayed in NumPy.

`Report` is public. What only the package itself needs to know of a run is in the report's `RunRecord`.
"""

import html
from collections.abc import Callable
from dataclasses import dataclass, field

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.mirrors import Device
from stencil_nb.compile.errors import Span
from stencil_nb.runtime.session.listings import known_listing
from stencil_nb.runtime.session.targets import target_named
from stencil_nb.system.machine import copy_bandwidth

_TEMPORAL_BLOCKING = "because several steps share each pass over memory"


@dataclass(frozen=True)
class Kernel:
    name: str
    lines: tuple[int, ...]
    """The source lines fused into it, in the cell or in helpers."""
    source_lines: tuple[str, ...]
    """The text of those lines."""
    reason: str = ""
    """Why it is not fused with the kernel before it."""
    serial: tuple[int, ...] = ()
    """On a GPU: the lines of the loops that it runs on a single thread."""
    schedule: str = field(default="", compare=False)
    """On CPU threads: how it is blocked, tiled and shared, and why."""
    distribution: str = ""
    """On ranks: how the arrays of this kernel, and of those that follow it, are split and exchanged."""
    undistributed: str = ""
    """On ranks: why it ran in the calling process instead."""
    _iterations_in_a_pass: int = field(default=1, compare=False, repr=False)


def kernel_entry(summary: KernelSummary) -> Kernel:
    lines = dict(sorted({(span.filename, span.line): span.text for span in summary.spans}.items()))
    return Kernel(
        summary.name,
        lines=tuple(line for _, line in lines),
        source_lines=tuple(lines.values()),
        reason=summary.reason,
        serial=tuple(span.line for span in summary.serial),
        schedule=summary.schedule,
        distribution=summary.distribution,
        undistributed=summary.undistributed,
        _iterations_in_a_pass=summary.iterations_in_a_pass,
    )


@dataclass
class Fallback:
    line: int
    reason: str
    seconds: float
    _span: Span = field(repr=False)


@dataclass
class RunRecord:
    device: Device | None = None
    traffic: str = ""
    """The arrays that one step reads and leaves, in words."""
    listers: list[Callable[[str], str]] = field(default_factory=list)
    """For each program of the run, a function from a listing's name to the generated code."""


@dataclass(repr=False)
class Report:
    target: str
    threads: int = 1
    """The most threads that a kernel ran on."""
    compile_seconds: float = 0.0
    """Making or loading machine code. Zero if the process already had it."""
    capture_seconds: float = 0.0
    """Analysing the source."""
    transfer_seconds: float = 0.0
    run_seconds: float = 0.0
    device_seconds: float = 0.0
    """The part of `run_seconds` that a GPU was at work, by its own clock."""
    steps: int = 0
    """Iterations of the outermost loops that did array work."""
    effective_bytes: int = 0
    """A_eff, summed over the whole run."""
    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    blas_calls: list[Fallback] = field(default_factory=list)
    """The large products, which run in BLAS by choice."""
    split_loops: list[Fallback] = field(default_factory=list)
    """The loops that Python ran, with compiled pieces in each step."""
    left_to_numpy: list[Fallback] = field(default_factory=list)
    """The loops and statements that compile, and that NumPy has run because it was timed to be the faster."""
    choice: str = ""
    """What `auto` chose, and why."""
    checked: int = 0
    """With `check`: how many runs of compiled code were repeated in NumPy."""
    difference: str | None = None
    """With `check`: the first statement and step that differ."""
    _record: RunRecord = field(default_factory=RunRecord)

    @property
    def throughput(self) -> float:
        """T_eff in GB/s: `effective_bytes` over `run_seconds`."""
        return self.effective_bytes / self.run_seconds / 1e9 if self.run_seconds else 0.0

    def source(self, target: str | None = None) -> str:
        """The generated code for a target, by default the one that ran, or for a stage such as `"hlo"`."""
        target = known_listing(target or self.target)
        if target == "numpy":
            return "# NumPy runs the code as it is written.\n"
        listings = dict.fromkeys(lister(target) for lister in self._record.listers)
        return "\n\n".join(listings) or "# Nothing was compiled. On NumPy, only loops have a listing.\n"

    def _summary(self) -> str:
        """One line: where it ran, for how long, and how fast."""
        parts = [f"{self.target} (auto)" if self.choice else self.target]
        if self.kernels:
            parts += [_count(len(self.kernels), "kernel"), hardware_of(self)]
        lasted = duration(self.run_seconds)
        parts.append(f"{_count(self.steps, 'step')} in {lasted}" if self.steps else lasted)
        if self.effective_bytes and not target_named(self.target).is_emulated:
            parts.append(f"T_eff {self.throughput:.3g} GB/s")
        if self.transfer_seconds:
            parts.append(f"transfers {duration(self.transfer_seconds)}")
        if self.compile_seconds:
            parts.append(f"compiled in {duration(self.compile_seconds)}")
        if self.checked:
            parts.append("DIFFERS from NumPy" if self.difference else "checked against NumPy")
        return " · ".join(parts)

    def _details(self) -> list[str]:
        details = [self.choice] if self.choice else []
        if self.effective_bytes and (peak := peak_bandwidth(self)):
            share = f"T_eff is {self.throughput / peak:.0%} of the {peak:.3g} GB/s measured for a large copy"
            is_blocked = any(kernel._iterations_in_a_pass > 1 for kernel in self.kernels)
            cause = _TEMPORAL_BLOCKING if is_blocked else "where data stays in cache"
            why = f": it passes 100% {cause}" if self.throughput > peak else ""
            details.append(f"{share}{why}.")
        if target_named(self.target).is_emulated:
            details.append("The kernels ran in emulation, so these times say nothing about a GPU.")
        elif self.device_seconds:
            rate = self.effective_bytes / self.device_seconds / 1e9
            details.append(
                f"The GPU's own clock gives {duration(self.device_seconds)}, and T_eff {rate:.3g} GB/s."
            )
        if self._record.traffic:
            details.append(self._record.traffic)
        for kernel in self.kernels:
            apart = f" (not fused with the one before: {kernel.reason})" if kernel.reason else ""
            details.append(f"{kernel.name}{apart}")
            details += [f"{n:5}  {text}" for n, text in zip(kernel.lines, kernel.source_lines, strict=True)]
            if kernel.schedule:
                details.append(f"  schedule: {kernel.schedule}")
            if kernel.distribution:
                details.append(f"  ranks: {kernel.distribution}.")
        return details

    def _notes(self) -> list[str]:
        def ran_in(place: str, entry: Fallback) -> str:
            share = f"{entry.seconds / (self.run_seconds or 1):.0%} of the time"
            return f"line {entry.line} ran in {place} ({share}): {entry.reason}.\n{entry._span.excerpt()}"

        notes = [ran_in("NumPy", fallback) for fallback in self.fallbacks]
        if notes:
            around = "The lines around it compiled. " if self.kernels else ""
            notes.append(f"{around}Pass --strict to make this an error.")
        for entry in self.left_to_numpy:
            notes.append(f"{ran_in('NumPy', entry)}\nPass --strict to run it compiled all the same.")
        notes += [ran_in("BLAS", call) for call in self.blas_calls]
        for loop in self.split_loops:
            notes.append(f"The loop on line {loop.line} ran in pieces, a step at a time: {loop.reason}.")
        at_home = {kernel.undistributed: kernel for kernel in reversed(self.kernels) if kernel.undistributed}
        for reason, kernel in reversed(at_home.items()):
            where = f"The kernels from line {kernel.lines[0]}" if kernel.lines else "Some compiled code"
            notes.append(f"{where} ran on this process's threads, and not on the ranks, because {reason}.")
        for line in dict.fromkeys(line for kernel in self.kernels for line in kernel.serial):
            notes.append(
                f"The loop on line {line} ran serially, on one thread of the GPU: its iterations may depend "
                "on each other. Slices, or Jacobi or red-black order, would use them all."
            )
        if self.difference:
            notes.insert(0, f"--check: {self.difference}\nThe variables hold NumPy's values.")
        return notes

    def __repr__(self) -> str:
        return "\n".join([self._summary(), *self._details(), *self._notes()])

    def _repr_html_(self) -> str:
        def block(lines: list[str]) -> str:
            text = html.escape("\n".join(lines))
            return f'<pre style="white-space: pre-wrap; margin: 0.3em 0">{text}</pre>' if lines else ""

        summary = f'<summary style="cursor: pointer">{html.escape(self._summary())}</summary>'
        return f"<div><details>{summary}{block(self._details())}</details>{block(self._notes())}</div>"


def record_of(report: Report) -> RunRecord:
    return report._record


def hardware_of(report: Report) -> str:
    """The device's name, or the number of threads."""
    return device.name if (device := report._record.device) else _count(report.threads, "thread")


def peak_bandwidth(report: Report) -> float | None:
    """GB/s of a large copy on the hardware of the run, or None for an emulated device."""
    return device.copy_bandwidth() if (device := report._record.device) else copy_bandwidth(report.threads)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
