"""The abstract interpreter: it walks the user's syntax tree, and emits IR where Python would compute.

It follows Python's own order of evaluation, on the abstract values of `state/values.py`. What the host can
decide is decided at once, under a guard: `if order == 2` emits one side alone, and a call to a helper emits
the helper's body. What depends on an array or a counter becomes a branch or a loop of the IR.

    statements, expressions     the `Interpreter`, with a case for each kind of syntax
    calls, inlining             a call goes to a handler, to the host, or into the callee's source
    joins                       branches, and the values of variables where the two sides meet
    for_while                   whether a loop is compiled, peeled or unrolled
    unrolling, iterators        which short loops are better unrolled; `zip`, `enumerate` and the like
    consuming                   generators and `map`, where they are used up at once
    loop_carries                the values that one iteration hands to the next
"""
