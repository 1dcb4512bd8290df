"""What rewritten code calls while Python runs it. `rewrite` puts those calls in.

`frame` has the hooks and explains their protocol, and `device_frame` adds those that fetch arrays from a
device. `callees` gives hooks to the functions that are called. `loop` runs the user's loops, `laps` times
them and runs them without hooks, and `loop_report` tells the report. The other modules answer the questions
that those ask: whether an operation is array work, whether a value can reach an array, and whether compiled
code agrees with NumPy.
"""
