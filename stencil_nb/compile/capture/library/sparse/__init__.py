"""Products of SciPy's sparse matrices with arrays, in SciPy's order of adding.

SciPy is optional, and is imported only once the user has made a matrix.

    matrices.py     which objects those are, and the arithmetic on them that the host does ahead of a loop
    slots.py        a matrix rearranged so that a product is one array statement
    by_rows.py      a matrix of which each MPI rank holds some rows
    analyses.py     keeps either form for as long as the matrix is unchanged
    multiplying.py  the product: that statement, a collective call, or else a call to SciPy
"""
