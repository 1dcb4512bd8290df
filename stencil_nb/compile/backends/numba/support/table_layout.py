"""The tables that the host writes and machine code reads, as positions of 8-byte cells."""


class Team:
    """What all the threads of a run share. What different threads write lies on different cache lines."""

    THREADS, YIELD, SUBMIT, SWEEP, COPY, SCRATCH, MEMBERS, MEMBER_CELLS, RECORD_CELLS, LATCHES = range(10)
    PYTHON, SLEEP, NAP = range(10, 13)
    """The function that makes a call in Python, and the one that sleeps, with its argument."""
    READ_FLAGS, CLEAR_FLAGS = range(13, 15)
    """The C library's functions for the floating-point exception flags."""
    CLOCK = 15
    """C's `timespec_get` in a timed call, and otherwise 0."""
    REQUEST, WRITTEN, TORN, OUTCOME = range(16, 20)
    """`TORN`: a request to abandon has cut a kernel short. `OUTCOME` is of the last call in Python."""
    ARRIVED = 32
    GENERATION, LATCHED, CALLS = range(48, 51)
    """`CALLS` counts those that Python has finished."""
    CELLS = 64


class Patience:
    SPINS = 2000
    """Before a thread that waits starts to give way."""
    YIELDS = 200
    """Before a thread that waits for Python starts to sleep."""
    IDLE_ITERATIONS = 256
    """Threads that launch nothing pass a barrier after this many iterations, to learn of any request."""


class Member:
    """One thread's own. `STAGED` holds a record on its way in, and the queue of records follows that."""

    PHASES = 0
    OPERANDS, POINTERS = 1, 13
    """Of a call: its result and arguments, and the three pointers that one of NumPy's inner loops takes."""
    TEAM, NUMBER, GROUP, ITERATION, NEXT, SWEEPS, AGREED, IDLE = range(16, 24)
    AWAITED = 24
    """The channel whose messages have yet to arrive, or 0."""
    REPEATED, UNTIL, FREE = range(25, 28)
    """A launch that can go straight into the queue, up to which iteration, and how far past `STAGED`."""
    STAGED = 28


class Record:
    """A deferred launch. `STATE` is 0 where there is none, and 2 on the final iteration."""

    STATE, ARGUMENTS = range(2)


class Launch:
    """A kernel: its group's `Sweep`, its number in the group, and the size of its record."""

    GROUP, INDEX, CELLS = range(3)


class Sweep:
    """A fusion group under one tiling. `THREADS` is followed by the address of a `Share` for each."""

    DEPTH, KERNELS, IS_BLOCKED, PHASES, INTERIOR_PHASES, IS_ONE_ITERATION, TALLY, THREADS = range(8)


class Tally:
    """What the first thread has seen of a group in a timed call. The other cells keep it apart in memory."""

    NANOSECONDS, LAUNCHES, SINCE, NOW = range(8, 12)
    CELLS = 24


class Share:
    """One thread's share of a sweep.

    `NEIGHBOURS` counts the numbers that follow it. Then come each phase's count of split tiles, and those.
    """

    LIVE, PART, NEIGHBOURS = range(3)


class SplitTile:
    """`CELLS` includes its jobs, which follow. If it `IS_WHOLE`, each is one call and holds its `Part`."""

    CELLS, JOBS, IS_WHOLE, FIRST, END, CHUNK, FIRST_TILED, END_TILED, TILE, HEAD = range(10)


class Job:
    """`RINGS` counts the pairs of an offset and a ring's length that follow it. Then comes the task."""

    CELLS, RECORD, STATE, FUNCTION, SIZES = range(5)
    LOW, HIGH, LOW_TILED, HIGH_TILED = range(5, 9)
    """They lie as the start of a `Part` does."""
    READY, SLOPE, READY_TILED, SLOPE_TILED, COLUMNS, MOST_PLANES, RINGS, HEAD = range(9, 17)
    """`MOST_PLANES` are done between two looks at the host's request."""


class Part:
    """What a job does at one step of the wavefronts. A slot for each of its rings follows."""

    START, STOP, LEFT, RIGHT, WAVEFRONT, SLOTS = range(6)


class Transfer:
    """The task of a copy, in bytes. `WHOLE` is the record's cell with the store's address, or 0."""

    WHOLE, OUTWARD, ROWS, RUN, RING, RING_PLANE, RING_COLUMN, RING_ROW = range(8)
    STORE, STORE_PLANE, STORE_COLUMN, STORE_ROW, STORE_WAVEFRONT = range(8, 13)


class Site:
    """A `Call`. `LOOP` is NumPy's inner loop, or 0 if Python makes the call. Each thread has a `Batch`."""

    ROUTINE, NUMBER, LOOP, DATA, FACTOR, SOURCE_STEP, TARGET_STEP, STEPS = range(8)
    BATCHES = 12


class Batch:
    """One thread's rows of a transform: how often to call the loop, and its first offsets, in bytes."""

    REPEATS, SOURCE, TARGET, DIMENSIONS = range(4)
    CELLS = 6


class Outcome:
    """Of a call in Python. `FAILED` is for the `Check` that follows, and `STOPPED` ends the run."""

    DONE, FAILED, STOPPED = range(3)


class Channel:
    """An exchange between ranks, as two lists of orders. `BUFFERS` starts the addresses in them."""

    ROUTINE, START, TEST, ORDERS, LATE_ORDERS, FLAG, STATUS = range(7)
    BUFFERS = 24


class Order:
    """`OTHER` is the address of a message's bytes, or of its request.

    The message has no gaps. In the buffer, its box is so many planes of so many rows of so many bytes.
    """

    KIND, OTHER, BUFFER, OFFSET, BYTES, ROWS, ROW_STRIDE, PLANES, PLANE_STRIDE, CELLS = range(10)
    END, PACK, UNPACK, COMBINE, START, WAIT = range(6)


class Pulse:
    """A rank's heartbeat. `ACQUIRE` and `RELEASE` are Python's, for a lock that is free once it is to end."""

    START, TEST, ACQUIRE, RELEASE, LISTEN, LOCK, PEERS = range(7)
    MICROSECONDS, ENDED, ERRAND, FLAG, STATUS = range(7, 12)
    """`ERRAND` is a function that the beating thread has to call, and that clears this cell."""
    CELLS = 32
    SEND, RECEIVE, HEARD, PEER_CELLS = range(4)
    """Of each peer. Their cells follow the others."""
