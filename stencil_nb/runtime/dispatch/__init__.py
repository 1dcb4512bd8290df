"""Find or make the compiled code for a place in the user's source, as a JIT's dispatcher does.

A *site* is such a place, and to *offer* a site is to ask for code that fits the variables as they now are:

    variants          replay the guards of earlier captures, and capture anew if none holds
    repeated_helpers  for `auto`, keep a helper out of a capture that calls it too often
    read_only         for `auto`, drop the guards on overlaps where they make no difference
    lowering          run the passes on a new capture
    obstacles         decline what must not run compiled just now
    rank_agreement    with distributed arrays, make sure that every rank has the same program
    builds            fetch or compile the machine code, which for `auto` happens in the background
    estimates         rough times, for what is worth compiling and what is worth timing
    gpu_choice        for `auto`, whether a compiled loop moves to a GPU, by `gpu_estimates` and the clock

`sites` takes those steps in order, and answers with one of the `outcomes`.
"""
