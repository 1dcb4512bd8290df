"""Instrument a syntax tree, so that its code is offered to the compiler before Python runs it.

The offers go from large to small. A statement is offered together with those after it. If it is declined,
each subexpression is offered, and failing that each single operation, on the values that Python has computed
for the operands. So only what has no compiled form runs in NumPy, and in its own order. For example:

    u = 2 * sort(v + w)     the statement, `2 * sort(v + w)` and `sort(v + w)` are all declined
                            `v + w` compiles, NumPy runs `sort`, and `2 * <its result>` compiles

Each place that is offered is a site, and has a number in a `SiteTable`. In the templates, `F` is the frame:
`host/frame.py` explains its hooks, and shows what the rewritten code looks like.
"""
