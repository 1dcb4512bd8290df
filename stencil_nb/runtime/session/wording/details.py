"""What stands behind a report's fold: all that ran outside compiled code, and then the kernels."""

from stencil_nb.runtime.session.report import Fallback, Report, duration, peak_bandwidth, record_of
from stencil_nb.runtime.session.targets import target_named
from stencil_nb.runtime.session.wording.time_spent import TimeSpent

_TEMPORAL_BLOCKING = "because several steps share each pass over memory"


def details(report: Report, spent: TimeSpent) -> list[str]:
    return [*filter(None, [report.choice]), *_outside_kernels(report, spent), *_kernels(report)]


def _kernels(report: Report) -> list[str]:
    details = []
    if report.effective_bytes and (peak := peak_bandwidth(report)):
        share = f"T_eff is {report.throughput / peak:.0%} of the {peak:.3g} GB/s measured for a large copy"
        is_blocked = any(kernel._iterations_in_a_pass > 1 for kernel in report.kernels)
        cause = _TEMPORAL_BLOCKING if is_blocked else "where data stays in cache"
        why = f": it passes 100% {cause}" if report.throughput > peak else ""
        details.append(f"{share}{why}.")
    if target_named(report.target).is_emulated:
        details.append("The kernels ran in emulation, so these times say nothing about a GPU.")
    elif report.device_seconds and report.choice:  # The CPU has moved some of the bytes.
        details.append(f"The GPU's own clock gives {duration(report.device_seconds)} for its part.")
    elif report.device_seconds:
        rate = report.effective_bytes / report.device_seconds / 1e9
        details.append(
            f"The GPU's own clock gives {duration(report.device_seconds)}, and T_eff {rate:.3g} GB/s."
        )
    if record_of(report).traffic:
        details.append(record_of(report).traffic)
    for kernel in report.kernels:
        apart = f" (not fused with the one before: {kernel.reason})" if kernel.reason else ""
        details.append(f"{kernel.name}{apart}")
        details += [f"{n:5}  {text}" for n, text in zip(kernel.lines, kernel.source_lines, strict=True)]
        if kernel.schedule:
            details.append(f"  schedule: {kernel.schedule}")
        if kernel.distribution:
            details.append(f"  ranks: {kernel.distribution}.")
    return details


def _outside_kernels(report: Report, spent: TimeSpent) -> list[str]:
    def ran_in(place: str, entry: Fallback, including: str = "") -> str:
        share = f"{spent.share(entry.seconds)} of the time{including}"
        return f"line {entry.line} ran in {place} ({share}): {entry.reason}.\n{entry._span.excerpt()}"

    notes = [ran_in("NumPy", fallback) for fallback in report.fallbacks]
    if notes:
        around = "The lines around it compiled. " if report.kernels else ""
        notes.append(f"{around}Pass --strict to make this an error.")
    for entry in report.left_to_numpy:
        including = ", counting any lines above that it holds" * bool(report.fallbacks)
        notes.append(f"{ran_in('NumPy', entry, including)}\nPass --strict to run it compiled all the same.")
    notes += [ran_in("BLAS", call) for call in report.blas_calls]
    for loop in report.split_loops:
        notes.append(f"The loop on line {loop.line} ran in pieces, a step at a time: {loop.reason}.")
    at_home = {kernel.undistributed: kernel for kernel in reversed(report.kernels) if kernel.undistributed}
    for reason, kernel in reversed(at_home.items()):
        where = f"The kernels from line {kernel.lines[0]}" if kernel.lines else "Some compiled code"
        notes.append(f"{where} ran on this process's threads, and not on the ranks, because {reason}.")
    for line in dict.fromkeys(line for kernel in report.kernels for line in kernel.serial):
        notes.append(
            f"The loop on line {line} ran serially, on one thread of the GPU: its iterations may depend "
            "on each other. Slices, or Jacobi or red-black order, would use them all."
        )
    return notes
