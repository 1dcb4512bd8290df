"""The part of a frame that its loops need too: the user's variables, and the results of compiled code."""

from typing import Any

import numpy as np

from stencil_nb.compile.capture.state.environment import MISSING, fetch, store
from stencil_nb.compile.errors import OutOfThreads, TargetError
from stencil_nb.runtime.dispatch.gpu_choice import gpu_choice
from stencil_nb.runtime.dispatch.lowering import Lowered
from stencil_nb.runtime.dispatch.outcomes import Ready
from stencil_nb.runtime.dispatch.sites import Site
from stencil_nb.runtime.launch.offloading import start_timed
from stencil_nb.runtime.launch.replay import Ending
from stencil_nb.runtime.launch.start import Running
from stencil_nb.runtime.rewrite.site_table import SiteTable
from stencil_nb.runtime.session.race import Race
from stencil_nb.runtime.session.session import Session


class FrameState:
    def __init__(self, session: Session, table: SiteTable, namespace: dict[str, Any], local: Any) -> None:
        """`local` is a function's tuple of closure cells, an embedded shell's dict of locals, or None."""
        self.session, self._table, self.roots = session, table, (namespace, local)
        self.sync_to_host = session.mirrors.release
        self.jump: str | None = None
        """A `break`, `continue` or `return` that compiled code has reached, and Python has yet to make."""
        self._stack: list[Any] = []
        self._shortage = ""
        """Why the last compiled code could not start, if it could not."""

    def take(self) -> Any:
        """Pop the next of the values that the last hook has left."""
        return self._stack.pop()

    def push(self, value: Any) -> None:
        self._stack = [value]

    def leave_to_numpy(self, site: Site, race: Race, seconds: float, lowered: Lowered | None) -> None:
        """Tell the report that NumPy has run the site for so long, having won its race."""
        recorder = self.session.recorder
        recorder.leave_to_numpy(site.span, race, seconds)
        if lowered and recorder.is_new((lowered, race)):
            recorder.record.listers.append(lowered.lister(self.session.options.settings))

    def leave(self, ending: Ending) -> None:
        self.jump, self._stack = ending.jump, [ending.value]

    def start(self, ready: Ready, iterations: int = 0) -> Running | None:
        """None if memory or threads are short, in which case Python runs the code.

        A loop has at most so many iterations to go.
        """
        self._shortage = ""
        try:
            if iterations and self.session.tier_up and (choice := gpu_choice(self.session, ready)):
                return start_timed(self.session, ready, choice, iterations)
            return Running(self.session, ready)
        except TargetError as error:
            if not self.session.tier_up:
                raise
            self._shortage = str(error)
        except OutOfThreads as error:  # The next offer gets code that needs none.
            self.session.threads, self._shortage = 1, str(error)
        except MemoryError:  # NumPy needs less at once, or raises this on the right line.
            if ready.lowered.program.sharded:  # The other ranks have started, and cannot follow.
                raise
            self._shortage = "there was not enough memory to run it compiled"
        return None

    def _holder(self, name: str) -> Any:
        namespace, local = self.roots
        if isinstance(local, tuple):
            names = self._table.cell_names or []
            return local[names.index(name)] if name in names else namespace
        return local if local and name in local else namespace

    def sizes(self, names: list[str]) -> list[int]:
        """Of the arrays that have these names."""
        values = (fetch(self._holder(name), name) for name in names)
        return [value.size for value in values if type(value) is np.ndarray]

    def lookup(self, name: str) -> Any:
        if (value := fetch(self._holder(name), name)) is MISSING:
            raise KeyError(name)
        return value

    def assign(self, name: str, value: Any) -> None:
        store(self._holder(name), name, value)

    def is_local(self, name: str) -> bool:
        return self._holder(name) is not self.roots[0]
