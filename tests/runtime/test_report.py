"""The report opens with where the time went, and with the one change that would gain most."""

import pickle

import numpy as np
import pytest
from support.oracle import run
from support.tiers import tiers

import stencil_nb
from stencil_nb.compile.errors import Reason, Span
from stencil_nb.runtime.session.report import Fallback, Kernel, Report, record_of


def opening(report):
    return str(report).split("\n\n")[0].split("\n")


def made_up(compiled=0.0, **fields):
    report = Report("numba", kernels=[Kernel("kernel_1", (1,), ("u += 1",))], **fields)
    record_of(report).compiled_seconds = compiled
    return report


def on_line(line, seconds, reason="np.sort has no compiled form"):
    return Fallback(line, reason, seconds, Span("<nowhere>", line))


def test_the_parts_add_up_to_the_wait():
    report = made_up(
        2.0, run_seconds=8.0, compile_seconds=1.5, capture_seconds=0.5, fallbacks=[on_line(3, 5)]
    )
    assert opening(report)[0] == (
        "Took 10.00 s: 50% in NumPy on line 3, 20% compiling, 20% in compiled code, "
        "10% in other NumPy and Python."
    )


def test_overlapping_times_never_pass_the_whole():
    report = made_up(0.5, run_seconds=1.0, fallbacks=[on_line(3, 0.9), on_line(4, 0.8)])
    assert opening(report)[0] == "Took 1.00 s: 50% in compiled code, 50% in NumPy on line 3."


def test_only_the_costliest_line_stands_before_the_fold():
    lines = [
        on_line(2, 0.1, "np.cheap has no compiled form"),
        on_line(5, 0.6, Reason("it is odd", "Even it.")),
    ]
    report = made_up(0.3, run_seconds=1.0, fallbacks=lines)
    _, finding, *_, remedy = opening(report)
    assert (finding, remedy) == ("Line 5 ran in NumPy (60% of the time): it is odd.", "Even it.")
    before, behind = report._repr_html_().split('<div class="stencil-summary"')
    assert "Even it." in before and "np.cheap" in behind and "kernel_1" in behind
    assert not any(word in before for word in ("np.cheap", "kernel", "T_eff"))
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"fallbacks": [on_line(2, 0.01)]}, []),
        ({"compile_seconds": 0.1}, []),
        ({"compile_seconds": 2.0}, ["Compiling is paid for once."]),
        ({"difference": "u differs", "fallbacks": [on_line(2, 0.9)]}, ["--check: u differs"]),
    ],
)
def test_what_is_worth_a_word(fields, advice):
    assert opening(made_up(0.99, run_seconds=1.0, **fields))[1:2] == advice


def test_where_numpy_has_won_the_advice_names_the_cause():
    fields = {"run_seconds": 1.0, "compile_seconds": 2.0, "left_to_numpy": [on_line(1, 0.9, "it was slower")]}
    assert opening(made_up(**fields))[1] == "Line 1 was left to NumPy: it was slower."
    assert "np.sort" in opening(made_up(fallbacks=[on_line(2, 0.01)], **fields))[1]


@pytest.mark.parametrize("step", ["u += 1", "pass"])
def test_auto_names_the_line_that_keeps_a_loop_from_compiling(step, fresh_sites):
    with tiers():
        report = stencil_nb.run(f"for n in range(9):\n    {step}\n    u.sort()", {"u": np.zeros(9)})
    record_of(report).compiled_seconds = record_of(report).seconds_before_switch = 0.0
    finding, excerpt = opening(report)[1:3]
    assert finding.startswith("Line 3 keeps the loop on line 1 from compiling")
    assert finding.endswith("u.sort has no compiled form.") and excerpt.strip() == "u.sort()"


def test_a_statement_is_named_as_the_user_spells_it():
    report = run("for n in range(4):\n    u += 1\n    import os", {"u": np.zeros(9)})
    assert report.split_loops[0].reason == "on line 3, `import` has no compiled form"
