"""Rewrite a syntax tree so that its code is offered to the compiler before Python runs it.

Each statement is offered together with those after it. If it is declined, Python runs a form of it in
which each subexpression is offered, and failing that each single operation, on the values that Python has
computed for its operands. So only what has no compiled form runs in NumPy, and in its own order.
`frame.py` is the other half of each template here.
"""
