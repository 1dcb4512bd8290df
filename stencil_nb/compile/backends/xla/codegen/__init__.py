"""Print a program as JAX source. From the outside in:

`function.py` prints the module and the signature, `blocks.py` the loops and branches, `stores.py` and
`products.py` the array statements, `indexing.py` the elements, and `expressions.py` the arithmetic.
"""
