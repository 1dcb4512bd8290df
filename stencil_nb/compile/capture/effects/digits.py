"""Printed text has NumPy's digits, although compiled sums and functions may differ in the last places.

So the host repeats such operations, with NumPy, on copies of their operands:

    print(u.sum() - mass)      ->      print(sub(TAPE.sum(), mass))

The compiled operations are emitted too, and kept only where a floating-point error in one has to raise.
"""

import ast

from stencil_nb.compile.capture.effects.recipes import Recipes, method
from stencil_nb.compile.capture.library.operators import OPERATORS
from stencil_nb.compile.capture.objects import ufuncs
from stencil_nb.compile.capture.state.channels import Applied, Recipe
from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Array, CompiledScalar, Method
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import is_rounded_differently

_LEFT_TO_NUMPY = "NumPy has to compute what is printed, so that the digits are its own"


class PrintedRecipes(Recipes):
    _is_operand = False
    """Whether the value is for an operation that the host repeats."""

    def of_computed(self, node: ast.expr, is_kept: bool) -> Recipe:
        b, start, bindings, sums = self._b, len(self._b.path.block), dict(self._b.path.bindings), self._b.sums
        b.sums = set()
        try:
            value = self._code.evaluate(node)
        finally:
            has_sums, b.sums = bool(b.sums), sums
        block = tuple(b.path.block[start:])
        operations = walk.subexpressions(*(e for each in walk.statements(block) for e in walk.operands(each)))
        if self._calls_a_helper(node) or not (has_sums or any(map(is_rounded_differently, operations))):
            if self._is_operand and isinstance(value, Array) and not self._is_dense(value):
                return self._with_gaps(value)
            return self.of_value(value, is_kept)
        stored = {target.buffer for target in map(walk.target_of, walk.statements(block)) if target}
        is_pure = b.path.bindings == bindings and stored <= walk.allocated(block)
        # A check would judge the compiled result, and so could miss what the host then raises.
        if not (is_pure and isinstance(value, Array | CompiledScalar)) or walk.has_checks(block):
            raise Decline(_LEFT_TO_NUMPY)
        outer, self._is_operand = self._is_operand, True
        recipe = self._repeated(node)
        self._is_operand, self._results[recipe] = outer, value
        return recipe

    def _calls_a_helper(self, node: ast.expr) -> bool:
        """A function of the user's is compiled wherever it is called."""
        match self._code.peek(node.func) if isinstance(node, ast.Call) else None:
            case HostValue(value=callee):
                package = str(getattr(callee, "__module__", type(callee).__module__)).partition(".")[0]
                return package not in ("numpy", "math", "builtins")
            case None | Method(_, str()):
                return False
        return True

    def _with_gaps(self, array: Array) -> Recipe:
        """The order of a sum depends on the gaps in a view, so the host makes the same view of a copy."""
        if self._is_dense(array):
            return self.of_value(array, is_kept=False)
        match array.origin:
            case (view, Array() as whole, *key) if array.buffer is whole.buffer:
                return Applied(view, (self._with_gaps(whole), *(self.of_value(part, False) for part in key)))
        raise Decline(_LEFT_TO_NUMPY)

    def _is_dense(self, array: Array) -> bool:
        dense = ir.dense_strides(array.shape, ufuncs.natural_order(self._b, array.shape, [array]))
        return all(array.access.stride(k) == dense[k] for k, length in enumerate(array.shape) if length > 1)

    def _repeated(self, node: ast.expr) -> Recipe:
        match node:
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return Applied(OPERATORS[type(op)][0], (self.of(left, False), self.of(right, False)))
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return Applied(OPERATORS[type(op)][0], (self.of(operand, False),))
            case ast.Call(function):
                if isinstance(callee := self._code.peek(function), HostValue):
                    return self.of_call(callee.value, node)
                if isinstance(function, ast.Attribute):
                    return self.of_call(method(function.attr), node, self.of(function.value, False))
        raise Decline(_LEFT_TO_NUMPY)
