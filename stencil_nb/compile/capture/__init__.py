"""Capture: turn a region of the user's Python into an IR program, without running it or changing anything.

A *region* is a loop, or a run of statements. An abstract interpreter walks its syntax tree with the user's
real variables in view. An array is known by its layout alone, and an operation on one emits a statement:

    u[1:] += dt * v[:-1]      ->      allocate tmp; over [7]: tmp[i0] = dt * v[i0]
                                      over [7]: u[i0 + 1] = u[i0 + 1] + tmp[i0]

Whatever capture relies on, such as "`u` is 8 floats" and "`u` and `v` do not overlap", becomes a *guard*. The
program is used again for as long as the guards hold. Code with no compiled form raises `Decline`, and Python
runs that code. A capture that learns something too late raises `Restart`, and begins again with that fact.

The *host* is the Python process around compiled code. `b` is always the `Builder`. Imports point downwards:

    region.py, whole_call.py    the entry points: for cells and `@stencil`, and for `to_jax`
    syntax/                     the interpreter: statements, expressions, calls, branches and loops
    effects/                    appending, printing and random draws, which the host does between batches
    library/                    a handler for each function and operator; a new NumPy function goes here
    objects/                    what each kind of value does: indexing, broadcasting, scalar arithmetic
    state/                      the abstract values, the guards, and the program so far
"""
