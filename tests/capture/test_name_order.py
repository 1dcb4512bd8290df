"""New globals and attributes appear in the order in which the run sets them."""

import pytest
from support.oracle import prepare, run

NAMES = [
    "if n == 2: o.late = u.max()\no.early = u.min()",
    "if n == 0: o.first = 1\no.second = 2",
    "if n == 2: c = 1\nif n == 1: b = 1\nif u[0] > 0: a = 1",
    "if n % 2: a = 1; b = 2\nelse: b = 3; a = 4",
    "if n == 1: a = 1\nb = 2\na = 3",
    "for i in range(9):\n    if u[i] > 0: b = 1; a = 2\n    else: a = 3; b = 4\n    u[i] = a - b",
    "for i in range(n): a = i\nb = 1",
    "if n == 0: continue\na = 1\nif n == 2: break\nb = 2",
    "for i in range(9): z = u[i]; y = z + 1; u[i] = y\nx = 1",
    "while u[0] < 4:\n    if u[0] > 2: a = 1\n    b = 2; u += 1",
]


def names_after(execute, body):
    namespace = prepare("import types; o, u = types.SimpleNamespace(), np.linspace(0.5, -1, 9)", __file__)
    execute("for n in range(3):\n    u += 1\n    " + body.replace("\n", "\n    "), namespace)
    return [name for name in namespace if not name.startswith("__")], list(vars(namespace["o"]))


@pytest.mark.parametrize("body", NAMES)
def test_new_names_come_in_the_order_of_the_run(on_reference, body):
    assert names_after(lambda *arguments: run(*arguments, strict=True), body) == names_after(exec, body)


@pytest.mark.slow
@pytest.mark.parametrize("body", NAMES)
def test_new_names_on_each_target(target, body):
    got = names_after(lambda *arguments: run(*arguments, target=target, strict=True), body)
    assert got == names_after(exec, body)
