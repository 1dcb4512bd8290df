"""A handler for each NumPy function, builtin and operator that compiles.

To add a function or a method
-----------------------------

1. Write a *handler* in the module that fits. It takes the `Builder`, and then the arguments that it supports,
   under NumPy's own names. A call that does not fit this signature is left to NumPy. Each argument is a
   `Value` (see `state/values.py`), and so is the result:

       def peak_to_peak(b: Builder, a: Value, axis: Value | None = None) -> Value:
           return ufuncs.apply(b, np.subtract, [extreme(op, b, a, axis) for op in ("maximum", "minimum")])

   Build it from what exists, in NumPy's own order of operations, and no back end has to change:

       as_array(a), given(axis)                 require an array; tell an argument from None
       ufuncs.apply, ufuncs.where               elementwise work, with NumPy's promotion and broadcasting
       basic_indexing.sliced, .rearranged       views
       b.allocate, ufuncs.store                 a new array, and filling it
       static_arguments, scalars.fixed_integer  an axis, a shape or an option, which becomes a guard
       masked.lift                              accept `u[mask]` and `u[:n]` too

   Match NumPy's dtype, its memory order, and whether it returns a view. Raise `Decline` for a case that you
   leave to NumPy, and `WouldRaise` where NumPy raises. Read a host value only through `b.guards`.
2. Add a row to `FUNCTIONS` or `METHODS` in `numpy_table.py`, or to `_SHARED` if it is both. CuPy's function
   of the same name then compiles too. Builtins and `math` have their table in `builtins_and_math.py`.
3. Name it in the table of `docs/what-compiles.md`, and add a line that uses it to `ALSO_COMPILED` in
   `tests/end_to_end/test_docs.py`. If it has more cases, give them a file in `tests/capture`, with the
   `matches_numpy` fixture, which fails if the line ran in NumPy.

Lazy arrays have a table of their own, in `lazy/building/dispatch.py`.

To add a ufunc
--------------

If NumPy's result is exactly that of a few existing ufuncs, write a handler, as `pointwise.scaled` is for
`np.deg2rad`. Otherwise add its name to `UFUNCS` in `objects/ufuncs.py`, and to `_ON_COMPLEX` if it is to take
complex numbers. It then reaches the back ends as an `Op` of that name, whose arguments all have one dtype:

    Numba   calls NumPy's own loop, for floats. For an inline form, which integers need, define NAME under
            `@_operation` in `backends/numba/llvm/arithmetic.py`.
    CUDA    calls `np::NAME`, which you must define in `backends/cuda/codegen/numpy.cuh`. For a function of
            C's library, that is one `UNARY` or `BINARY` entry. The emulator compiles the same header.
    JAX     calls `jnp.NAME`. If that differs, define NAME in `backends/xla/support/arithmetic.py`, and list
            it in `SUPPORT` and `_ALWAYS_OURS` in `backends/xla/codegen/expressions.py`.
    MPI     runs Numba's code, and needs nothing. Nor do the verifier and the reference back end.

Its warnings are lost unless `ir/hazards.py` lists them, in `_FROM_FINITE_OPERANDS` and
`_INVALID_ON_INFINITIES`. Add a cell that warns to `WARNS` in `tests/runtime/test_warnings.py`. Compiled code
has to raise the processor's flag wherever NumPy warns, also for a NaN operand.

In `ir/cost.py`, add it to `_TRANSCENDENTALS` if it is not exactly rounded. `test_every_ufunc` in
`tests/capture/test_arithmetic.py` tries all of `UFUNCS`, bit for bit unless the name starts with one of its
`ROUNDED`. Run that with `-m slow` too, for the CUDA emulator and JAX. A function of C's library that the
CPU's code comes to call belongs in `C_FUNCTIONS` in `tests/package/test_systems.py`.
"""
