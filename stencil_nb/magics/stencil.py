"""The magic itself."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import traitlets
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.display import display
from IPython.utils.capture import capture_output

from stencil_nb.magics import front_end
from stencil_nb.magics.arguments import options_help, parse_arguments
from stencil_nb.magics.cell_source import CellSource, register_cell
from stencil_nb.magics.tracebacks import hide_our_frames
from stencil_nb.runtime.cell import run_cell
from stencil_nb.runtime.comparing.comparison import Comparison
from stencil_nb.runtime.comparing.running import CannotCompare, Comparer
from stencil_nb.runtime.session.listings import stages_of
from stencil_nb.runtime.session.report import Report
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options, resolve
from stencil_nb.widgets.listing import Listing, Stages
from stencil_nb.widgets.view import View

if TYPE_CHECKING:
    from stencil_nb.magics.panels import Panels

_options_of = functools.lru_cache(maxsize=64)(Options)
"""Each call of a cell's function asks for its options, which take long to check."""


def _view(arguments: argparse.Namespace) -> View:
    fields, maps = arguments.live or (), arguments.cmap or ()
    return View(fields, arguments.axes or (), maps, arguments.arrows or ())


@magics_class
class StencilMagics(Magics):
    """Provides `%%stencil`, and holds the notebook's defaults for it."""

    shell: InteractiveShell

    target = traitlets.Unicode("auto", help="The target of a cell that has no -t.").tag(config=True)
    threads = traitlets.Int(
        None, allow_none=True, help="The most threads for a cell that has no --threads. None means all cores."
    ).tag(config=True)
    schedule = traitlets.Unicode("", help="The schedule of a cell that has no --schedule.").tag(config=True)
    fast_math = traitlets.Bool(False, help="Give every cell --fast-math.").tag(config=True)
    strict = traitlets.Bool(False, help="Give every cell --strict.").tag(config=True)
    check = traitlets.Bool(False, help="Give --check to every cell that can take it.").tag(config=True)

    def __init__(self, shell: InteractiveShell, **kwargs: Any) -> None:
        super().__init__(shell, **kwargs)
        self._loaded_panels: Panels | None = None
        self._last: tuple[Report, str] | None = None
        """The report and the text of the cell that ran last."""
        formatters: Any = shell.display_formatter
        formatters.ipython_display_formatter.for_type(Comparison, self._display_comparison)

    def _display_comparison(self, comparison: Comparison) -> None:
        """A sweep's chart is an output of its own, since exports keep no picture inside HTML."""
        if comparison.swept and not front_end.why_no_picture(self.shell):
            from stencil_nb.widgets.drawing.saved_output import sweep_picture

            if chart := sweep_picture(comparison):
                display(chart, raw=True)
        display({"text/html": comparison._repr_html_(), "text/plain": repr(comparison)}, raw=True)

    @property
    def _panels(self) -> "Panels":
        from stencil_nb.magics.panels import Panels

        self._loaded_panels = self._loaded_panels or Panels(self.shell, self._set_defaults)
        return self._loaded_panels

    def _set_defaults(self, **defaults: Any) -> None:
        for name, value in defaults.items():
            setattr(self, name, value)

    @traitlets.validate("target", "threads", "schedule")
    def _validate_default(self, proposal: Any) -> Any:
        try:
            Options(**{proposal.trait.name: proposal.value})
        except ValueError as reason:
            raise traitlets.TraitError(str(reason)) from None
        return proposal.value

    @no_var_expand
    @inspect.unwrap  # IPython 7 wraps a magic in two functions, which would show in every traceback.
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

        Play, pause and change `nu` in the background::

            %%stencil --panel --live u --slider nu=0.01:0.2

        Plot in metres, with arrows for the velocity::

            %%stencil --live T --axes y[m]=0:1 x[m]=0:2 --arrows u v --cmap viridis

        Time every target::

            %%stencil --compare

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

    @line_magic
    def stencil_panel(self, line: str) -> None:
        """Show the notebook's default target and threads, and the code of the cell that ran last."""
        if line.strip():
            raise UsageError("%stencil_panel takes no arguments.")
        if obstacle := front_end.why_no_panel(self.shell):
            print(f"%stencil_panel {obstacle}", file=sys.stderr)
            return
        key = front_end.cell_id(self.shell) or "%stencil_panel"
        self._panels.close(key)
        self._panels.for_the_notebook(key, Options(self.target, self.threads), self._last, self.target)

    def _run(self, arguments: argparse.Namespace, line: str, cell: str) -> Any:
        try:
            options = self._options(arguments)
        except ValueError as reason:
            raise UsageError(str(reason)) from None
        source, key = register_cell(self.shell, line, cell), front_end.cell_id(self.shell) or cell
        if self._loaded_panels:
            self._panels.close(key)
        if arguments.panel:
            return self._in_the_background(arguments, options, source, key)
        if arguments.compare is not None:
            return self._compare(arguments, options, source)
        with self._session(arguments, options, source, key) as session:
            try:
                value = self._execute(arguments, source, session)
            finally:
                self._last = session.report, source.text
                if arguments.output:
                    self.shell.user_ns[arguments.output] = session.report
        if self._loaded_panels:
            self._panels.follow(session.report, source.text)
        if arguments.show is not None:
            names = stages_of(arguments.show or session.report.target)
            display(Stages([Listing.of(session.report, name) for name in names]))
        if not arguments.quiet or session.report.difference:
            display(session.report)
        return None if value is None or source.ends_in_semicolon() else value

    def _execute(self, arguments: argparse.Namespace, source: CellSource, session: Session) -> Any:
        # The two differ in a shell that is embedded in a function.
        namespace, local_namespace = self.shell.user_global_ns, self.shell.user_ns
        return run_cell(
            session,
            source.text,
            namespace,
            filename=source.filename,
            function_options=lambda: self._options(arguments),
            local_namespace=None if local_namespace is namespace else local_namespace,
            future_flags=source.future_flags,
        )

    def _in_the_background(
        self, arguments: argparse.Namespace, options: Options, source: CellSource, key: str
    ) -> None:
        if obstacle := front_end.why_no_panel(self.shell):
            consequence = "The cell was not run: a panel changes no variable by itself."
            print(f"--panel {obstacle} {consequence}", file=sys.stderr)
        else:
            ranges = dict(arguments.slider or ())
            self._panels.background(key, options, source, _view(arguments), ranges, arguments.pace)

    def _compare(self, arguments: argparse.Namespace, options: Options, source: CellSource) -> None:
        try:
            comparer = Comparer(
                source.text,
                self.shell.user_global_ns,
                "",
                functools.partial(self._execute, arguments, source),
                lambda target: dataclasses.replace(options, target=target),
                functools.partial(capture_output, stdout=False, stderr=False),
            )
            comparison = comparer.run(arguments.compare or None, arguments.sweep)
        except CannotCompare as reason:
            raise UsageError(str(reason)) from None
        if arguments.output:
            self.shell.user_ns[arguments.output] = comparison
        if not arguments.quiet:
            display(comparison)

    def _options(self, arguments: argparse.Namespace) -> Options:
        target = self.target if arguments.target is None else arguments.target
        wants_to_see_code = arguments.show is not None or arguments.live or arguments.panel
        return _options_of(
            resolve(target) if wants_to_see_code else target,
            self.threads if arguments.threads is None else arguments.threads,
            arguments.fast_math or self.fast_math,
            arguments.strict or self.strict,
            arguments.check or (self.check and not arguments.panel and arguments.compare is None),
            " ".join(arguments.schedule) or self.schedule,
        )

    def _session(
        self, arguments: argparse.Namespace, options: Options, source: CellSource, key: str
    ) -> contextlib.AbstractContextManager[Session]:
        """A session whose observer shows as much of the run as was asked for and can be seen."""
        if arguments.live:
            obstacle = front_end.why_no_picture(self.shell)
            if obstacle is None:
                is_watched = front_end.why_no_panel(self.shell) is None
                return self._panels.live(key, options, source, _view(arguments), is_watched)
            print(f"--live {obstacle} Running without plots.", file=sys.stderr)
        return self._plain_session(options, arguments.quiet)

    @contextlib.contextmanager
    def _plain_session(self, options: Options, quiet: bool) -> Iterator[Session]:
        progress = None if quiet else front_end.progress_display(self.shell)
        try:
            yield Session(options, observer=progress)
        finally:
            if progress:
                progress.close()
