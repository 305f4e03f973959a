"""The layouts of frames. A frame is a row of 64-bit integers: numbers, and addresses of arrays.

Compiled code takes all its arguments through one, so every stage has the same signature, and new
arrays or sizes need no new code. An address is 0 if there is no such array.

The frame of a job in a step has five sections, one after the other:

| Section | Layout |
|---|---|
| What the driver reads | `Job` |
| The spikes that it follows, if any | `Spikes` |
| What its kind of loop needs | One of the layouts from `Synapses` to `History` |
| The tape that it writes or reads, if any | `Tape` |
| The arrays of its function | `Operand`, once for each, from `FIRST_OPERAND` on |

`Copy`, `Run` and `Calls` are whole frames of their own.
"""

from enum import IntEnum, unique


@unique
class Job(IntEnum):
    """What the driver needs to know of any job."""

    FUNCTION = 0  # The address of the compiled stage, or `LIST_SPIKES`.
    NEEDS_BARRIER = 1  # Whether the threads wait for each other first.
    IS_SERIAL = 2  # Whether the first thread does it all.
    WORK = 3  # About how many places it visits, for each spike if it follows any.
    SIZE = 4  # The number of units or targets, which the threads share out.
    IDLE_UNTIL = 5  # It is skipped before this step.


LIST_SPIKES = 0
"""In place of a function: the driver's own job of listing the units that have just fired."""


@unique
class Spikes(IntEnum):
    """A spike buffer, as a list of the units that fired for each of its rows."""

    LISTS = 6  # Address. Each row has room for every unit.
    LENGTHS = 7  # Address. The length of each row's list.
    ROW_MASK = 8  # A step's row is its number with just these bits.
    N_UNITS = 9
    N_LAGS = 10
    SHORTEST_LAG = 11
    EXTRA_LAGS = 12  # Address. How much longer than the shortest each lag is.


@unique
class Synapses(IntEnum):
    """A wiring, in groups of rows: by source, or by block of targets.

    `pcdyn.spiking.wiring` explains rows and blocks.
    """

    STARTS = 13  # Address. Where each group starts.
    ROWS = 14  # Address. The rows in the order of the groups, or 0 if they are stored so.
    BLOCKS = 15  # Address, if grouped by source. The block of each row.
    SOURCES = 16  # Address, if grouped by block. The source of each row, in the groups' order.
    WEIGHT_ROWS = 17  # Address. The row of weights that each row uses, or 0 if it has its own.
    WEIGHTS = 18  # Address. It is only prefetched: the function reads weights as an operand.
    WIDTH = 19  # The synapses in a row.
    N_GROUPS = 20


@unique
class SharedWeights(IntEnum):
    """The weights that positions share, with a column for each feature."""

    N_ROWS = 13
    N_FEATURES = 14


@unique
class Events(IntEnum):
    """The events of an input, in order of time."""

    STEPS = 13  # Address.
    UNITS = 14  # Address.
    COUNT = 15
    NEXT = 16  # Address of the number of the first that has not been visited.


@unique
class Appending(IntEnum):
    """A spike list that is being recorded."""

    LENGTH = 13  # The rows that have been written since the host last emptied it.


@unique
class Listing(IntEnum):
    """What `LIST_SPIKES` reads."""

    FLAGS = 13  # Address. A byte for each unit, which says whether it fired.


@unique
class History(IntEnum):
    """What keeps the rows of a spike list on a tape, before later steps overwrite them."""

    LISTS = 13  # Address. With these in place of `Spikes`' own, the job runs in silent steps too.
    LENGTHS = 14  # Address.
    COUNTS = 15  # Address of the spike buffer, or 0 if its counts need not be kept.
    KEPT_UNITS = 16  # Address of a tape, which has each row's length and then its units.
    KEPT_COUNTS = 17  # Address of a tape, which has their counts at the same entries.
    RESET_PERIOD = 18


@unique
class Tape(IntEnum):
    """Where a job is on its tape, which has an entry for each place that it has visited."""

    CURSOR = 21  # The next entry.
    LAST_START = 22  # From any later entry on, a step might not fit.
    DROPPED = 23  # How many entries were overwritten for lack of room.
    HAS_DROPPED = 24  # Address of a number that is then set. All tapes share it.
    MARKS = 25  # Address. Where each step starts.
    MARK_MASK = 26  # A step's mark is at its number with just these bits.


FIRST_OPERAND = 27


@unique
class Operand(IntEnum):
    """One array of a stage's function, counted from its own first slot.

    For an array with a row for each step, this step's row is ``(step - LAG) & ROW_MASK``.
    """

    ADDRESS = 0
    LAG = 1
    ROW_MASK = 2
    ROW_WIDTH = 3


@unique
class Copy(IntEnum):
    """Copying bytes into a row of a recording, or over a variable at a reset."""

    SOURCE = 0  # Address, or 0 to write zeros.
    DESTINATION = 1  # Address.
    N_BYTES = 2
    ROW_BYTES = 3  # How far the destination moves on with each sample.
    FIRST_BYTE = 4  # Where in the source to start.
    ITEM_BYTES = 5  # The size of one number. A backward pass needs it, since it adds.


@unique
class Run(IntEnum):
    """The driver's own frame."""

    # The program lists the addresses of frames: the copies of a sample, those of a reset, and then
    # the jobs of a step.
    PROGRAM = 0
    RESETS_START = 1
    JOBS_START = 2
    PROGRAM_END = 3

    LAST_STEP = 4
    RESET_PERIOD = 5
    RESET_WORK = 6  # What a reset counts against the budget.
    SAMPLE_STEPS = 7  # Address.
    N_SAMPLES = 8
    BUDGET = 9  # The work after which the driver returns to Python.
    BARRIER_COUNT = 10  # Address of how many times any thread has come to a barrier.
    FIRST_SAMPLE = 11  # For a backward pass: the first that belongs to this call.

    # The driver writes these as it returns.
    NEXT_STEP = 12
    NEXT_SAMPLE = 13
    WORK_DONE = 14


CALL_COLUMNS = 5
"""A call is a function's address, and then its four arguments."""


@unique
class Calls(IntEnum):
    """A list of calls of compiled functions."""

    TABLE = 0  # Address. It has a row for each call.
    COUNT = 1
    STOP = 2  # Address of a number. Once it is not 0, no more calls are made.
    N_MADE = 3
