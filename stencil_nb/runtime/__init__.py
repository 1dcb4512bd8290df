"""Run the user's code in CPython, and hand what can compile to the compiler: a JIT with graph breaks.

The modules here are the entry points. One run goes through the folders in this order:

    rewrite     put hooks into the syntax tree, so that each statement, expression and operation is offered
    host        the hooks themselves, which Python calls as it runs the rewritten code
    dispatch    capture what is offered, or find it in the guard cache, and get its machine code
    launch      run the machine code, and bind the user's variables to its results
    reach       the objects that a cell, or another thread, can get at
    session     the options, the state and the report that all of those share

`comparing` and `background` run a cell several times or on a thread, with `snapshots` of its variables.
"""
