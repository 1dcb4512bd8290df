"""No name of the user's meets one of ours, in rewritten code or in any printer."""

import copy
import keyword
import re

import numpy as np
import pytest
from support.generators.hostile_names import MACROS, NORMALISED, NOT_ASCII, distinct_names
from support.oracle import assert_matches, prepare, usable

from stencil_nb.compile.ir.names import Names, ProvisionalNames

NAMES = [name for name in distinct_names() if name not in ("np", "range")]
KEYS = [
    "",
    " ",
    "a\nb",
    "a\rb",
    "1",
    "²",
    "*/",
    "a\\",
    '"',
    "#",
    "//",
    "$",
    "Memory(",
    "None",
    "\0",
    "\ud800",
]


def in_chunks(names, size):
    return [pytest.param(names[k : k + size], id=names[k]) for k in range(0, len(names), size)]


def numbered(names):
    return {name: number + 0.5 for number, name in enumerate(names)}


def with_each_name_as(role, names):
    """A function that falls back in its loop, so that it is opened, offered in parts and compiled."""
    listed, values = ", ".join(names), ", ".join(str(-number) for number in range(len(names)))
    setup = f"""
def the_function(the_field, {listed if role == "parameter" else ""}):
    {f"{listed} = {values}" if role == "local" else ""}
    def the_closure():
        {f"nonlocal {listed}" if role == "free" else "pass"}
        for the_step in range(2):
            the_field[1:] += np.median(the_field) + {names[0]}
            the_log.append([{listed}])
    {f"{listed} = {values}" if role == "free" else ""}
    the_closure()
    for the_step in range(2):
        the_field[1:] += np.median(the_field) + {names[-1]}
        the_log.append([{listed}])
"""
    return setup, f"the_function(the_field, {values if role == 'parameter' else ''})"


@pytest.mark.parametrize("role", ["global", "local", "parameter", "free"])
def test_any_name_in_a_function(role, on_reference):
    setup, cell = with_each_name_as(role, NAMES)
    report = assert_matches(
        cell,
        lambda: prepare(setup, the_field=np.arange(5.0), the_log=[], **numbered(NAMES)),
        strict=False,
        check=True,
    )
    assert report.kernels and not report.difference
    assert {fallback.reason for fallback in report.fallbacks} == {"np.median has no compiled form"}


def test_any_name_in_a_loop_that_is_checked(on_reference):
    listed = ", ".join(NAMES)
    cell = f"while the_field[0] < 3:\n    the_field += 1\n    {listed} = {', '.join(reversed(NAMES))}"
    variables = numbered(NAMES)
    report = assert_matches(cell, lambda: prepare("", the_field=np.zeros(3), **variables), check=True)
    assert report.kernels and not report.difference


def test_no_text_stands_for_the_frame():
    cell = "u += 1\ntexts = '<the frame of a stencil_nb cell>', '<F>', 1 in {()}, frozenset({frozenset()})"
    assert_matches(cell, lambda: {"u": np.zeros(3)}, target="numpy")


def cell_on(names):
    """The names take turns as arrays and scalars, in a loop with a stencil, a wrap, a branch and a sum."""
    arrays, scalars = names[::2], names[1::2]
    variables = numbered(scalars) | {name: np.full((4, 6), k + 1.0) for k, name in enumerate(arrays)}
    terms = " + ".join(f"{name}[1:]" if name in arrays else name for name in names)
    cell = f"""
for the_step in range(3):
    the_field[:-1] = np.roll(the_field, 1, 1)[1:] * 0.5 + {terms}
    the_total = the_field.sum() + {" + ".join(scalars)}
    if the_total > 0:
        the_field[0, 0] = {arrays[0]}[1, 1]
"""
    return cell, variables | {"the_field": np.zeros((4, 6))}


def matches(cell, variables, target):
    report = assert_matches(cell, lambda: prepare("") | copy.deepcopy(variables), target=target)
    assert report.kernels
    return report


@pytest.mark.parametrize("target", ["numba", "jax:cpu", "cupy:emulated"])
def test_the_words_of_a_listing_as_the_names_in_its_cell(target):
    cell, variables = cell_on(["an_array", "a_scalar"])
    code = re.sub(r"(# |// ).*", "", matches(cell, variables, usable(target)).source())
    words = set(re.findall(r"(?<![\w.])[A-Za-z]\w*", code)) - {"np", "range", *keyword.kwlist}
    cell, variables = cell_on(sorted(word for word in words if not word.startswith("the_")) + MACROS)
    matches(cell, variables, target)


@pytest.mark.slow
@pytest.mark.parametrize("names", in_chunks(NAMES, 60))
def test_every_hostile_name_on_each_target(target, names):
    for order in (names, names[1:] + names[:1]):
        cell, variables = cell_on(order)
        matches(cell, variables, target)


def test_keys_that_are_any_text(matches_numpy):
    keys = [*KEYS, *NOT_ASCII, *(name for pair in NORMALISED for name in pair)]
    terms = " + ".join(f"scalars[{key!r}] * arrays[{key!r}]" for key in keys)
    arrays = {key: np.full(3, number + 1.0) for number, key in enumerate(keys)}
    cell = f"for _ in range(2):\n    u += {terms}"
    matches_numpy(cell, u=np.zeros(3), scalars=numbered(keys), arrays=arrays)


def test_the_ir_listing_tells_an_axis_from_a_variable(matches_numpy):
    listing = matches_numpy("u += i0", u=np.zeros(3), i0=1.5).source("ir")
    assert "u[i0] + i0_2" in listing


def test_names_are_distinct_as_python_reads_them():
    names, namespace = Names(), {}
    hints = [*KEYS, *(name for pair in NORMALISED for name in pair), "class", "x" * 40, "x" * 41]
    exec("\n".join(f"{names.fresh(hint)} = 0" for hint in hints), {}, namespace)
    assert len(namespace) == len(hints)


def test_provisional_names_give_way_to_the_printers_own_words_and_to_nothing_else():
    names = ProvisionalNames()
    i, i_2, q, real, u = map(names.fresh, ["i", "i_2", "q", "real", "u"])
    text = f'for i in f("q"): {u}[i] = {i} + {i_2} + {q}.real + {real}  # u'
    assert names.resolve(text) == 'for i in f("q"): u[i] = i_3 + i_2 + q.real + real  # u'
