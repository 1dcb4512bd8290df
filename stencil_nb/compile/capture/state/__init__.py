"""What a capture knows.

values          the abstract values that expressions evaluate to
guards          the assumptions made about the user's objects, to be tested before each launch
builder         the statements so far, and what each location holds on the current path
environment     the user's variables as they were before the region
tables          small arrays of integers, whose elements the host reads
contents        kernels and sparse matrices, which the host reads whole
scopes          which location a name stands for
aliasing        from arrays that may overlap to buffers that do not; `ownership` covers mapped files
binding_order   the order in which new globals appear
source          the syntax tree of a live function; `installation` tells a library's from the user's
"""
