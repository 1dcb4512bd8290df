"""Save, restore and copy all the state that a cell can change.

`runtime/reach/` finds that state. A `Snapshot` restores it in place, for `--compare` and after a rank is
lost. A `PrivateCopy` duplicates it, so that the panel can run while the notebook goes on, and merges the
changes back. What other threads and processes can write is never restored.
"""
