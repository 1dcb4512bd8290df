"""Capture a cell, run passes on it and compare listings. Nothing is compiled or run.

A cell may use the float arrays `u`, `v` and `w` of 8 elements, `grid` of 6 by 8, and the integer array `at`
of 8. Keywords replace those, or add other variables.
"""

import ast
import difflib
import textwrap

import numpy as np

from stencil_nb.compile.capture.region import Region, capture
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir.printing import listing
from stencil_nb.compile.passes import common_passes
from stencil_nb.compile.passes.pipeline import Pass, names_of, run_passes


def captured(cell, **variables):
    """The capture of a whole cell, which is a single loop or a run of statements."""
    namespace = {name: np.ones(8) for name in "uvw"} | {"grid": np.ones((6, 8)), "at": np.arange(8)}
    namespace |= {"np": np, **variables}
    first, *others = statements = ast.parse(textwrap.dedent(cell)).body
    is_loop = isinstance(first, ast.For | ast.While) and not others
    roots = [namespace, None]
    if is_loop and isinstance(first, ast.For):
        roots.append(eval(ast.unparse(first.iter), namespace))
    outcome = capture(Region("<cell>", statements, is_loop), roots).outcome
    if isinstance(outcome, Decline):
        raise outcome
    assert outcome.count == len(statements), "only the first statements of the cell compile"
    return outcome


def ahead_of(name, cell, **variables):
    """The program that a common pass is given. `name` is as in `--show ir:NAME`, or None for after all."""
    outcome = captured(cell, **variables)
    passes = common_passes(outcome.numpy_scalars)
    return run_passes(outcome.program, passes[: name and names_of(passes).index(name)])


def optimised(cell, **variables):
    """The program that a target's own passes are given."""
    return ahead_of(None, cell, **variables)


def after(function, program, *arguments, makes=()):
    """The result of one pass. Going through `Pass` has the verifier check the result."""
    return Pass(function, arguments, makes).run(program)


def text_of(program):
    """The listing, without the inputs and the quoted source lines."""
    lines = listing(program).splitlines()
    return "\n".join(line for line in lines if not line.lstrip().startswith(("input ", "# line")))


def assert_listing(program, expected):
    wanted, found = textwrap.dedent(expected).strip().splitlines(), text_of(program).splitlines()
    assert found == wanted, "\n".join(["- expected, + found", *difflib.ndiff(wanted, found)])


def assert_unchanged(function, program, *arguments):
    result = after(function, program, *arguments)
    assert_listing(result, text_of(program))
    assert result.body == program.body
