"""Run compiled code, and make its results look as if NumPy had computed them.

start     allocate and launch, or make a direct call
routine   what all the launches of a region have in common, worked out once
bindings  afterwards, bind the user's variables
stepping  drive a compiled loop, with pauses for interrupts, observers and other threads
batches   run some iterations, behind a checkpoint where one of them may have to be undone
tapes     between batches, serve the loop's appends and prints (journal) and its random numbers (draws)
rollback  restore the checkpoint, and bisect to the iteration that Python has to run
replay    run one iteration in NumPy, for its warnings or for `check`

`offloading` moves a loop to a GPU and back under `auto`, and repeats it on the CPU if the card fails.
"""
