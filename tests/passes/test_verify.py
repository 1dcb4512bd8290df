"""The verifier rejects each kind of malformed program, and nothing passes over an unknown node."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from itertools import permutations
from typing import get_args

import numpy as np
import pytest
from support.oracle import ROOT

from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import printing
from stencil_nb.compile.ir.verify import Malformed, verify
from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.schedule_settings import ScheduleSettings

SPAN = Span("<cell>", 1)
U, V, LONG = (ir.Buffer(name, ir.FLOAT, (n,), (1,)) for name, n in (("u", 4), ("v", 4), ("long", 5)))
X, N = ir.Var("x", ir.FLOAT), ir.Var("n", ir.INT)
ONE, TRUE = ir.Const(1.0, ir.FLOAT), ir.Const(True, ir.BOOL)


@dataclass(frozen=True)
class Print:
    value: ir.Expr


class Doubled(ir.Let):
    pass


def whole(buffer):
    return ir.Access(buffer, ir.identity(1))


def fill(value, target=None):
    return ir.Assign(target or whole(U), value, (4,), (SPAN,))


def loop(*body, carries=()):
    return ir.Loop(N, ir.Const(0, ir.INT), ir.Const(3, ir.INT), 1, carries, body, None, SPAN)


def program(*body):
    return ir.Program((U, LONG), body, ())


def test_a_well_formed_program_passes():
    following = ir.Var("following", ir.FLOAT)
    step = loop(ir.Let(following, X), fill(following), carries=(ir.Carry(X, X, following),))
    assert verify(program(ir.If(TRUE, (ir.Let(X, ONE),), (ir.Let(X, ONE),), SPAN), step)) is None


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        (Print(ONE), "Print is not a statement"),
        (loop(Doubled(X, ONE)), "Doubled is not a statement"),
        (fill(Print(ONE)), "Print is not an expression"),
        (ir.Swap(U, U), "Swap is out of place"),
        (fill(ir.Op("triple", (ONE,), ir.FLOAT)), "triple is not an operation"),
        (fill(X), "x is used before it is set"),
        (fill(ONE, whole(V)), "v is used before it is set"),
        (ir.If(TRUE, (ir.Let(X, ONE),), (fill(X),), SPAN), "x is used before it is set"),
        (loop(carries=(ir.Carry(V, U, ir.Buffer("w", *U.layout)),)), "w is used before it is set"),
        (fill(ONE, ir.Access(U, ir.identity(1) * 2)), "u needs an index for each axis"),
        (ir.Let(X, whole(U)), "an axis outside the box"),
        (fill(ir.Access(U, (ir.Index.of(X),))), "an index is not an integer"),
        (fill(ir.Const(1.0, np.dtype("f4"))), "u is float64, and is given float32"),
        (ir.Let(N, ONE), "n is given float64"),
        (ir.Check(ONE, "", SPAN), "a condition is float64"),
        (ir.Reduce(X, "add", whole(U), (4,), (SPAN,), kept=1), "keeps axes"),
        (ir.Alias(V, LONG), "v and long differ"),
    ],
)
def test_each_rule(statement, fault):
    with pytest.raises(Malformed, match=fault):
        verify(program(statement))


def test_a_target_may_add_statements_operations_and_variables():
    extended = program(ir.Swap(U, U), fill(ir.Op("triple", (X,), ir.FLOAT)))
    assert verify(extended, (ir.Swap, "triple", X)) is None


def test_no_node_is_a_subclass_of_another_and_all_are_declared_together():
    kinds = {*get_args(ir.Statement), *get_args(ir.Expr), *get_args(ir.Atom), ir.Buffer}
    assert not [pair for pair in permutations(kinds, 2) if issubclass(*pair)]
    assert {kind.__module__ for kind in kinds} == {ir.__name__}
    assert [
        sub for kind in kinds for sub in kind.__subclasses__() if sub.__module__.startswith("stencil_nb")
    ] == []


@pytest.mark.parametrize("visit", [eliminate_dead_code, printing.listing])
def test_an_unknown_statement_is_not_dropped(visit):
    with pytest.raises(AssertionError, match="Print"):
        visit(program(fill(ONE), Print(ONE)))


@pytest.mark.parametrize(("package", "stage"), [("numba", "numba"), ("cuda", "cupy"), ("xla", "jax")])
def test_a_back_end_refuses_another_targets_statement(package, stage, monkeypatch):
    backend = pytest.importorskip(f"stencil_nb.compile.backends.{package}")
    monkeypatch.setattr("support.verifying.verify", lambda *_: None)
    with pytest.raises(ir.Unexpected, match="AllReduce"):
        backend.listing(program(fill(ONE), ir.AllReduce((U,), (SPAN,))), stage, "", ScheduleSettings())


@pytest.mark.slow
def test_mypy_lists_the_places_that_a_new_statement_needs(tmp_path):
    pytest.importorskip("mypy")
    shutil.copytree(ROOT / "stencil_nb", tmp_path / "stencil_nb")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    nodes = tmp_path / "stencil_nb/compile/ir/nodes.py"
    nodes.write_text(nodes.read_text().replace("\nStatement = (\n", "\nclass New: ...\nStatement = (New |\n"))
    printed = subprocess.run(
        [sys.executable, "-m", "mypy"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    places = {
        line.split(":")[0] for line in printed.splitlines() if '"assert_never"' in line and "New" in line
    }
    for part in (
        "ir/walk",
        "ir/verify",
        "ir/printing",
        "passes/dead_code",
        "backends/",
        "xla/",
        "distribute/",
    ):
        assert any(part in place for place in places), (part, printed)
