"""Check versions, threads, the cache and a small kernel on each target, and say how to mend each fault.

The exit status is 1 if there is a fault. A missing optional part is not a fault, unless -t names it.
"""

from collections.abc import Iterator, Sequence

from stencil_nb.commands.doctor import packages, system, trials
from stencil_nb.commands.doctor.finding import Finding, Verdict
from stencil_nb.commands.shell import say


def doctor(targets: Sequence[str], timeout: float) -> int:
    """With no targets, try all that are available."""
    faults = 0
    for finding in _findings(targets, timeout):
        say(finding)
        faults += finding.verdict is Verdict.FAULT
    say(f"\n{faults} fault{'s' * (faults != 1)}." if faults else "\nNo faults.")
    return 1 if faults else 0


def _findings(targets: Sequence[str], timeout: float) -> Iterator[Finding]:
    yield from packages.check()
    yield from system.check()
    for target in targets or trials.every_target():
        yield trials.check(target, bool(targets), timeout)
        if target == "numba":
            yield system.speeds()
