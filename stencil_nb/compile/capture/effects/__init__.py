"""Effects that wait: appending, printing and drawing inside a compiled loop. See `state/channels.py`.

tapes       open a channel, give an effect its tapes, and settle the channels once the loop is captured
recipes     turn the arguments of an effect into what the host will make them from
digits      leave to NumPy the sums and functions whose results are printed
lists       appends and stores, and what the loop may still read of a list that it appends to
output      `print`, a text file's `write`, and a progress bar's methods
draws       random numbers
"""
