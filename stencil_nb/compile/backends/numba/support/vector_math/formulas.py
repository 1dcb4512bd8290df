"""From a formula on `Real` to a function for Numba that LLVM's loop vectoriser can handle."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.extending import intrinsic

from stencil_nb.compile.backends.numba.support.vector_math.reals import Real, suffix

Formula: TypeAlias = Callable[[Real], Real]

_ALWAYS_FUSED = ("aarch64", "arm64", "powerpc64", "ppc64", "s390x")


class _Attributes(ir.FunctionAttributes):
    """llvmlite refuses the attributes that it does not know."""

    def add(self, name: str) -> None:
        set.add(self, name)

    def _to_list(self, result: ir.Type) -> list[str]:
        return sorted(self)


def _processor(context: Any) -> tuple[bool, list[int]]:
    """Whether it fuses a multiplication and an addition, and the bits in the vectors that loops may use."""
    triple, _, listed = context.codegen().magic_tuple()
    features = listed.split(",")
    widths = [256, 512] if "+avx512f" in features else [256] if "+avx" in features else [128]
    return triple.startswith(_ALWAYS_FUSED) or "+fma" in features, widths


def _name(formula: Formula, kind: ir.Type) -> str:
    return f"stencil_nb_{formula.__name__}_{suffix(kind)}"


def _begin(module: ir.Module, name: str, kind: ir.Type, is_fused: bool, *attributes: str) -> Real:
    """The argument of a new function."""
    function = ir.Function(module, ir.FunctionType(kind, [kind]), name)
    function.linkage = "internal"
    function.attributes = _Attributes(["nounwind", "readnone", "willreturn", *attributes])
    return Real(ir.IRBuilder(function.append_basic_block()), function.args[0], is_fused)


def _published(formula: Formula, define: Callable[[Any, ir.Module, ir.Type], None]) -> object:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        name = _name(formula, args[0].type)
        if name not in builder.module.globals:
            define(context, builder.module, args[0].type)
        return builder.call(builder.module.globals[name], args)

    def typed(typing: Any, x: Any) -> Any:
        return x(x), lower

    return intrinsic(typed)


def inlined(formula: Formula) -> object:
    """For a formula that holds for every float. A module gets one copy for each type, which LLVM inlines."""

    def define(context: Any, module: ir.Module, kind: ir.Type) -> None:
        x = _begin(module, _name(formula, kind), kind, _processor(context)[0], "alwaysinline")
        x.builder.ret(formula(x).value)

    return _published(formula, define)


def with_rare_calls(formula: Formula, limit: Callable[[Real], float]) -> object:
    """For a formula that needs fused multiply-add and a size up to `limit`. The C library does the rest.

    Inlined, the branch would keep the loop scalar. So the function stays a call, and names its versions for
    whole vectors, which the vectoriser calls in its place. Those branch once for all their lanes.
    """

    def finish(x: Real) -> None:
        builder, beyond = x.builder, abs(x) > limit(x)
        builder.function.linkage = "weak_odr"  # Or LLVM drops a vector version before it has a caller.
        usual, lanes = formula(x), getattr(x.value.type, "count", 1)
        mask = builder.bitcast(beyond, ir.IntType(lanes))
        with builder.if_then(builder.icmp_unsigned("!=", mask, mask.type(0)), likely=False):
            builder.ret(usual.unless(beyond, x.call(formula.__name__)).value)
        builder.ret(usual.value)

    def define(context: Any, module: ir.Module, kind: ir.Type) -> None:
        name, (is_fused, widths) = _name(formula, kind), _processor(context)
        if not is_fused:
            x = _begin(module, name, kind, is_fused, "alwaysinline")
            x.builder.ret(x.call(formula.__name__).value)
            return
        # The widest type in a loop sets its number of lanes.
        sizes = (32, 64) if isinstance(kind, ir.FloatType) else (64,)
        versions = []
        for lanes in sorted({width // size for width in widths for size in sizes}):
            vector = ir.VectorType(kind, lanes)
            finish(_begin(module, _name(formula, vector), vector, is_fused))
            versions.append(f"_ZGV_LLVM_N{lanes}v_{name}({_name(formula, vector)})")
        mapping = f'"vector-function-abi-variant"="{",".join(versions)}"'
        finish(_begin(module, name, kind, is_fused, "noinline", mapping))

    return _published(formula, define)
