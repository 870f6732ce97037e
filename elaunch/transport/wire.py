"""What travels on a link, and the limits that bound its memory."""

import struct

CHUNK_BYTES = 1 << 20
MAX_HEADER_BYTES = 1 << 16
SMALL_BYTES = 1 << 15  # up to here, data shares the prefix's frame

# Each message moves its link's position on by its cost. The sender stays within a window of the last position
# that the receiver acknowledged, and the same position, modulo the window, places it in a shared ring.
WINDOW_BYTES = 16 << 20
ACK_BYTES = 2 << 20
_MESSAGE_COST_BYTES = 320  # what queueing a message costs, beyond its content
CHUNKS_AHEAD = 8  # full chunks that fit in the window whatever is unacknowledged or lost to wrapping

# Link id, position after this message, data size, kind. 32 bytes keep the data behind it aligned.
PREFIX = struct.Struct("<QQIB11x")
KIND_OFFSET = 20
# An encrypted link fills the prefix's end: how many messages just before this may not have gone, and its number.
SEAL = struct.Struct("<HQ")
SEAL_OFFSET = PREFIX.size - SEAL.size

INLINE = 0  # prefix, data, header
FRAMED = 1  # prefix, header; the data is the next frame
LENT = 2  # the same, and the sender waits for this one's acknowledgement
HELLO = 3  # first on every link: the sender's card, signed for this link alone
END = 4  # last on a link that closes in order
WAKE = 5  # from this process: makes `receive` look up

# These go on the watch channel, with their argument in the position and size fields.
ACK = 6  # position, channel
BYE = 7  # a bit for each channel on which an END follows
DROPPED = 8  # the sender has given us up


def cost_of(data_bytes: int, header_bytes: int) -> int:
    return (data_bytes + header_bytes + _MESSAGE_COST_BYTES + 63) & ~63
