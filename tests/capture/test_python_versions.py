"""Code whose bytecode or scopes differ between the versions of Python."""

import re
import sys

import numpy as np
import pytest

U = np.linspace(0, 1, 7)
pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:stencil_nb")

# From Python 3.12 on, a comprehension's variables are listed among those of the function around it.
COMPREHENSIONS = {
    "shadows a global that is read": """
        k = 3.0
        def f(u):
            return sum([u * k for k in (1, 2)]) * k
        """,
    "shadows a global that is written": """
        def f(u):
            global w
            w = u * 2
            return w + sum([u * w for w in (1, 2)])
        """,
    "shadows a local": """
        def f(u):
            k = u * 3
            for _ in range(2):
                k = k + sum([u * k for k in (1, 2)])
            return k
        """,
    "shadows an outer function's variable": """
        def make(k):
            def f(u):
                nonlocal k
                k = u + k
                return k + sum([u * k for k in (1, 2)])
            return f, lambda: k
        f, peek = make(u * 5)
        """,
}


@pytest.mark.parametrize(
    ("call", "strict"),
    [("v = f(u)", True), ("print(end='', *[v := f(u)][:0])", False), ("for n in range(2): v = f(u)", True)],
)
@pytest.mark.parametrize("name", COMPREHENSIONS)
def test_a_comprehension_keeps_its_variable_to_itself(matches_numpy, name, call, strict):
    cell = f"{call}\nseen = peek() if 'peek' in globals() else None"
    matches_numpy(cell, COMPREHENSIONS[name], strict=strict, u=U)


@pytest.mark.parametrize("name", COMPREHENSIONS)
def test_a_comprehension_in_a_function_that_python_enters(matches_numpy, name):
    setup = re.sub(r"def f\(u\):\n( +)", r"\g<0>print('in')\n\1", COMPREHENSIONS[name])
    cell = "v = f(u)\nseen = peek() if 'peek' in globals() else None"
    assert not matches_numpy(cell, setup, strict=False, u=U).fallbacks


def test_locals_that_no_assignment_binds_hide_the_globals(matches_numpy):
    setup = """
        numpy = error = rest = first = last = 100.0
        def f(u):
            import numpy.linalg
            try:
                raise KeyError(2.0)
            except KeyError as error:
                u = u * error.args[0]
            match {"a": 3.0, "b": 4.0}:
                case {"a": first, **rest}:
                    u = u * first + rest["b"]
            print([k for k in (1, 2) if (last := k)])
            return numpy.sqrt(u) * last
        """
    matches_numpy("v = f(u)", setup, u=U)


def test_lambdas_on_one_line_are_told_apart(matches_numpy):
    setup = "f, g, h = lambda a: a + 1, lambda a: (lambda b: b * a)(a + 2), lambda a: 2.5"
    matches_numpy("v = f(u) * g(u) - h(u)", setup, u=U)


def test_docstrings_annotations_and_classes(matches_numpy):
    setup = '''
        class Rod:
            """A rod.

            Python 3.13 takes the indentation out of this.
            """

            def step(self, rate: float = 0.1) -> None:
                """And out of
                this."""
                change: np.ndarray = self.u[2:] - 2 * self.u[1:-1] + self.u[:-2]
                self.u[1:-1] += rate * change

            def run(self, steps: int) -> None:
                def say(n: int) -> None:
                    print(f"{n!r:>{steps}}")

                for n in range(steps):
                    self.step()
                    say(n)
        rod = Rod()
        rod.u = u**2
        '''
    matches_numpy("limit: int = 3\nrod.run(limit)", setup, u=U)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is that of Python 3.12")
def test_type_parameters(matches_numpy):
    setup = """
        def twice[T](a: T) -> T:
            return a * 2
        def loud[T](a: T) -> T:
            type Field = list[T]
            print(T, Field)
            return twice(a) + 1
        """
    matches_numpy("type Grid = np.ndarray\nv = loud(u) + twice(u)\ndel Grid", setup, u=U)
