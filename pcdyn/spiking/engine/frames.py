"""The slots of a frame: the row of integers that tells a compiled stage where its arrays are."""

# What the driver reads. A stage is skipped if its train has no spikes.
FUNCTION = 0  # The stage's address, or LIST.
MEETS = 1  # Whether the threads wait for each other first.
ALONE = 2  # Whether the first thread does it all.
WORK = 3  # About how many units or synapses it visits, for each spike if it has a train.

# The train of spikes: a ring with a list of units for each of the last steps.
LENGTHS, LISTS, MASK, UNITS = 4, 5, 6, 7
LAG, LAGS, LATER = 8, 9, 10  # The shortest lag, how many there are, and each one's excess.

SIZE = 11  # The units or the targets that the threads share out.

# The wiring: see `pcdyn.spiking.wiring`. An address is 0 if there is no such array.
STARTS, ROWS, BLOCKS, SOURCES, KERNEL_ROWS, WEIGHTS, WIDTH, GROUPS = range(12, 20)

# A list of events, or of spikes.
STEPS, CHANNELS, CURSOR = STARTS, ROWS, BLOCKS
IDLE_UNTIL = LAG  # A stage without a train is skipped before this step.

# The driver's own jobs: listing the flags of the units that fired, and copying or clearing bytes.
LIST = 0
FLAGS = STARTS
FROM, TO, STRIDE = STARTS, ROWS, BLOCKS

OPERANDS = 20  # The arrays of the traced function follow.

# The driver's own frame. PROGRAM lists the addresses of the frames that record, reset and step.
PROGRAM, RESETS, STEPPING, END = range(4)
LAST, PERIOD, SAMPLES, ROW, N_ROWS, BUDGET, ARRIVALS, REACHED, SPENT, RESET_WORK = range(4, 14)
