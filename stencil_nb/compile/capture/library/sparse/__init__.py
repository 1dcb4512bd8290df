"""Products of SciPy's sparse matrices with arrays, in SciPy's order of adding.

SciPy is never imported here: a matrix can only be met once the user has imported it.

    matrices.py     which objects those are, and the arithmetic on them that the host does ahead of a loop
    slots.py        a matrix rearranged so that a product is one array statement
    multiplying.py  the product: that statement, or else a call to SciPy
"""
