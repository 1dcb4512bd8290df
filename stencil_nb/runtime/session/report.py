"""What a run did: its times, its kernels, and what stayed in NumPy.

`Report` is public, and `wording/` puts it into words. What only the package itself needs to know of a run is
in the report's `RunRecord`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.mirrors import Device
from stencil_nb.compile.errors import Span
from stencil_nb.runtime.session.listings import known_listing
from stencil_nb.runtime.session.targets import target_named
from stencil_nb.system.machine import copy_bandwidth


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
    _cause: tuple[str, Span] | None = field(default=None, repr=False)
    """Of a loop: what did not compile, and where that stands."""


@dataclass
class RunRecord:
    device: Device | None = None
    traffic: str = ""
    """The arrays that one step reads and leaves, in words."""
    listers: list[Callable[[str], str]] = field(default_factory=list)
    """For each program of the run, a function from a listing's name to the generated code."""
    compiled_seconds: float = 0.0
    """The part of `run_seconds` that was spent in compiled code."""
    waited_seconds: float = 0.0
    """For which `auto` has stood aside for its compiles."""
    seconds_before_switch: float = 0.0
    is_still_compiling: bool = False
    declined_loops: list[Fallback] = field(default_factory=list)
    """Those that `auto` could not compile, and that ran with no compiled pieces either."""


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
        hint = " On NumPy, only loops have a listing." * (self.target == "numpy")
        return "\n\n".join(listings) or f"# Nothing was compiled.{hint}\n"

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

    def __repr__(self) -> str:
        from stencil_nb.runtime.session.wording.layout import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from stencil_nb.runtime.session.wording.layout import as_html

        return as_html(self)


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
