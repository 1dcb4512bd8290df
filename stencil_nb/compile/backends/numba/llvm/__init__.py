"""Lower the printed source straight to LLVM IR, with explicit vectors.

The source is a small, typed part of Python: scalars, tuples, loops, branches and the functions of this
package. Its types need no inference and its loops no dependence analysis, so LLVM has only to choose
instructions and registers.

    functions       statements and variables
    expressions     operators, subscripts and calls
    vector_loops    `for i in vectors(...)`
    memory          grids and tables, and their loads and stores
    neighbours      a row's shifted vectors, made in registers
    primitives      the other functions that the source calls, apart from arithmetic
    arithmetic      NumPy's operations on reals, and `complex_numbers` those on pairs
    vector_math     `exp`, `log`, `sin` and their kin, as formulas
    libraries       calls to NumPy's own loops and to the C library
    values          typed values with Python's operators, which add instructions to an `emitter`
    processor       the facts about the machine that shape the code
    machine_code    LLVM itself: optimising, assembling and loading
"""
