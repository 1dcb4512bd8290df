"""What each kind of value does under indexing, attribute access and arithmetic.

ufuncs                      elementwise work and stores on arrays; most handlers start here
subscripts                  `x[key]`, sent on to `basic_indexing`, `advanced_indexing`, `masked` or
                            `containers`
scalars, union_scalars      Python's own numbers, and numbers whose type depends on the data
attributes                  `x.name`
static_arguments            axes, shapes and options, which must be known during capture
elision                     the memory order of a result for which NumPy reuses a temporary
oversized, clear_on_demand  large `np.zeros` of which little is used
"""
