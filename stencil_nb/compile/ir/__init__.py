"""The intermediate representation (IR), which capture produces and every back end consumes.

The IR itself:

    nodes.py        every kind of node
    verify.py       the rules that a program has to keep
    walk.py         what a statement reads and writes, and helpers that rebuild a program
    printing.py     a program as text, with `names.py` for its symbols

Analyses, which change nothing:

    overlap.py      whether two accesses can touch one element
    dependence.py   whether a loop's iterations are independent
    footprint.py    which elements of its inputs a program may write
    hazards.py      which floating-point errors it can raise
    cost.py         how much arithmetic it does
    growth.py       the bound on the work and memory that compiling may add
"""
