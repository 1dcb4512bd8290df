"""The state of one run of a cell or a function. Nothing here captures or launches code.

`Session` holds the parts: the `Target` and `Options`, the `Clock`, the `Recorder` that fills in the `Report`,
the tier-up policy of `auto`, the held-back interrupts and floating-point warnings, and the observer.
"""
