"""The magic itself."""

import argparse
import contextlib
import inspect
import sys
from collections import ChainMap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import traitlets
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand, output_can_be_silenced
from IPython.display import display

from stencil_nb.magics import front_end
from stencil_nb.magics.arguments import options_help, parse_arguments
from stencil_nb.magics.cell_source import register_cell
from stencil_nb.magics.tracebacks import hide_our_frames
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.listings import stages_of
from stencil_nb.runtime.session import Session
from stencil_nb.runtime.targets import Options, resolve
from stencil_nb.widgets.listing import Listing, Stages

if TYPE_CHECKING:
    from stencil_nb.widgets.panel import Panel


@magics_class
class StencilMagics(Magics):
    """Provides `%%stencil`, and holds the notebook's defaults for it."""

    shell: InteractiveShell

    target = traitlets.Unicode("auto", help="The target of a cell that has no -t.").tag(config=True)
    threads = traitlets.Int(
        None, allow_none=True, help="The most threads for a cell that has no --threads. None means all cores."
    ).tag(config=True)

    def __init__(self, shell: InteractiveShell, **kwargs: Any) -> None:
        super().__init__(shell, **kwargs)
        self._panels: dict[str, Panel] = {}
        """Each cell's open panel."""

    @traitlets.validate("target", "threads")
    def _validate_default(self, proposal: Any) -> Any:
        try:
            Options(**{proposal.trait.name: proposal.value})
        except ValueError as reason:
            raise traitlets.TraitError(str(reason)) from None
        return proposal.value

    @no_var_expand
    @output_can_be_silenced
    @cell_magic
    def stencil(self, line: str, cell: str) -> Any:
        """Run a NumPy cell as fused, threaded kernels. The result is the same as without the magic.

        What cannot compile runs in Python, in order, and the report gives its line and the
        reason. Functions defined in the cell run compiled when later cells call them.

        {options}
        Examples
        --------
        Compile a time loop::

            %%stencil
            for step in range(1000):
                u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])

        Watch `u` change, and keep the report::

            %%stencil --live u -o report

        Read the generated code, and refuse to fall back on NumPy::

            %%stencil --show --strict

        Set the notebook's defaults::

            %config StencilMagics.target = "numpy"
            %config StencilMagics.threads = 4
        """
        try:
            return self._run(parse_arguments(line), line, cell)
        except BaseException as error:
            hide_our_frames(error, self.shell.user_global_ns)
            raise

    stencil.__doc__ = inspect.cleandoc(stencil.__doc__ or "").format(options=options_help())

    def _run(self, arguments: argparse.Namespace, line: str, cell: str) -> Any:
        try:
            options = self._options(arguments)
        except ValueError as reason:
            raise UsageError(str(reason)) from None
        source = register_cell(self.shell, line, cell)
        # The two differ in a shell that is embedded in a function.
        namespace, local_namespace = self.shell.user_global_ns, self.shell.user_ns
        with self._session(arguments, options, front_end.cell_id(self.shell) or cell) as session:
            try:
                value = run_cell(
                    session,
                    source.text,
                    namespace,
                    filename=source.filename,
                    kernel_options=lambda: self._options(arguments),
                    local_namespace=None if local_namespace is namespace else local_namespace,
                    future_flags=source.future_flags,
                )
            finally:
                if arguments.output:
                    local_namespace[arguments.output] = session.report
        if arguments.show is not None:
            names = stages_of(arguments.show or session.report.target)
            display(Stages([Listing.of(session.report, name) for name in names]))
        if not arguments.quiet or session.report.difference:
            display(session.report)
        return value

    def _options(self, arguments: argparse.Namespace) -> Options:
        target = self.target if arguments.target is None else arguments.target
        wants_to_see_code = arguments.show is not None or arguments.live
        return Options(
            resolve(target) if wants_to_see_code else target,
            self.threads if arguments.threads is None else arguments.threads,
            arguments.fast_math,
            arguments.strict,
            arguments.check,
        )

    def _session(
        self, arguments: argparse.Namespace, options: Options, cell_key: str
    ) -> contextlib.AbstractContextManager[Session]:
        """A session whose observer shows as much of the run as was asked for and can be seen."""
        if cell_key in self._panels:
            self._panels.pop(cell_key).close()
        if arguments.live:
            obstacle = front_end.why_no_panel(self.shell)
            if obstacle is None:
                return self._live_session(arguments.live, options, cell_key)
            print(obstacle, file=sys.stderr)
        return self._plain_session(options, arguments.quiet)

    @contextlib.contextmanager
    def _plain_session(self, options: Options, quiet: bool) -> Iterator[Session]:
        progress = None if quiet else front_end.progress_display(self.shell)
        try:
            yield Session(options, observer=progress)
        finally:
            if progress:
                progress.close()

    @contextlib.contextmanager
    def _live_session(self, fields: list[str], options: Options, cell_key: str) -> Iterator[Session]:
        # Imported here because they need the lab extra, and take a second to load.
        from stencil_nb.widgets.live import LiveFeed
        from stencil_nb.widgets.panel import Panel

        panel = self._panels[cell_key] = Panel(options.target, lambda name: setattr(self, "target", name))
        feed = LiveFeed(panel, fields, ChainMap(self.shell.user_ns, self.shell.user_global_ns), options)
        session = Session(options, observer=feed)
        display(panel)
        try:
            yield session
        except BaseException as error:
            feed.finish(session.report, error)
            raise
        feed.finish(session.report, None)
