"""Verify the IR before the first pass of each list, and after every pass."""

import threading

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir.verify import Malformed, verify
from stencil_nb.compile.passes.pipeline import Pass

faults = []
"""The runtime takes an exception in a pass for a reason to use NumPy, so each fault is kept here too."""


def verify_passes():
    run, latest = Pass.run, threading.local()

    def check(program, allowed, when):
        try:
            verify(program, allowed)
        except Malformed as fault:
            faults.append(f"{when}: {fault}")
            raise

    def verified(self, program):
        name = self.function.__name__
        if getattr(latest, "program", None) is not program:
            latest.allowed = (ir.Communicate,)  # A rank's own program starts with these.
            check(program, latest.allowed, f"before {name}")
        allowed = (*latest.allowed, *self.makes)
        latest.program, latest.allowed = run(self, program), allowed
        check(latest.program, allowed, f"after {name}")
        return latest.program

    Pass.run = verified
