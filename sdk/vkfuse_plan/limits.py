"""Limits that both ends know. docs/daemon.md lists them for users."""

MAX_RANK = 64
MAX_ELEMENTS = 1 << 40
MAX_MESSAGE_NBYTES = 32 << 20
MAX_REQUESTS_IN_FLIGHT = 1024
MAX_QUEUED_NBYTES = 4 * MAX_MESSAGE_NBYTES
MAX_PLAN_NBYTES = MAX_MESSAGE_NBYTES // 2
MAX_PLAN_NODES = 1 << 17
MAX_PLANS = 512
MAX_CLIENTS = 1024
# From connecting to greeting.
HANDSHAKE_S = 10

# One group becomes one shader, so these bound its bindings and the time it takes to compile.
MAX_GROUP_OPERANDS = 24
MAX_GROUP_COST = 1024
MAX_GROUP_STEPS = 4096
# Kernels count positions along a convolution's axes in 32 bits, with a sign.
MAX_WINDOW_REACH = 1 << 31

INLINE_NBYTES = 16 << 10
SEGMENT_NBYTES = 64 << 20
CHUNK_NBYTES = SEGMENT_NBYTES // 2
MAX_SPAN_NBYTES = 256 << 20
MAX_SEGMENTS = 64
TRANSFER_ALIGNMENT = 16
