"""What rewritten code calls while Python runs it. `rewrite` puts those calls in.

`frame` has the hooks and explains their protocol, and `device_frame` adds those that fetch arrays from a
device. `loop` runs the user's loops. The other modules answer the questions that those ask: whether an
operation is array work, whether a value can reach an array, whether `auto` should compile, and whether
compiled code agrees with NumPy.
"""
