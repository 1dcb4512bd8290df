"""Passes that only some targets run. Each target's `pipeline` lists its own.

Most of them deal with an *update*: a statement that writes an array from that array's own neighbours, such as
`u[1:-1] += u[2:]`. An update needs a second memory. The common passes give it a temporary, `rejoin.py` takes
that away again, and `double_buffering.py` or `unroll_by_two.py` then does better. The *edges* of an update
are the elements of the array that it leaves alone.
"""
