"""Single program, multiple data: every rank runs the same script under `mpiexec`, and captures for itself.

`agreement.py` checks that all ranks are about to launch the same program, and `executable.py` launches it.
"""
