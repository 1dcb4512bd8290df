"""A rank that has a GPU. The CUDA back end compiles the rank's program, and stops at each message.

`cards.py` chooses the GPU, and finds out whether MPI can read its memory. `channels.py` sends the messages,
which `copy_boxes.cuh` packs. `launch.py` joins these to the CUDA back end's launch.

Each rank chooses its batches, its tiles and its resident kernel by its own clock. That is safe because only
the program decides when a message is due, and a queued guess does nothing until the host has sent it.
"""
