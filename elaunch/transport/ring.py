"""The shared memory of one link on one host: a ring of messages, and a pipe that gets a byte for each.

Messages in a ring pass no ZeroMQ thread, which saves two of the three wake-ups on the way. The receiver opens
both through /proc. They are anonymous, so the kernel frees them with their last user, however that one ends,
and they take no room in /dev/shm. Pages are allocated on first use.
"""

import contextlib
import fcntl
import mmap
import os
import struct

from elaunch import linux
from elaunch.codec import Buffer
from elaunch.transport.wire import WINDOW_BYTES, cost_of

_RECORD = struct.Struct("<ii")  # the sizes of the data and the header, or a mark in place of the first
_WRAP, _END = -1, -2
_DATA_OFFSET = 64
# The pipe must never fill. It may have one page that is partly read.
_PIPE_BYTES = WINDOW_BYTES // cost_of(0, 0) + 1 + mmap.PAGESIZE
_TURN_MESSAGES = 64  # then other senders get their turn


def _name(link_id: int) -> str:
    return f"elaunch-ring-{link_id:016x}"


def _open_pipe(path: str) -> int:
    # With both ends open, neither side meets SIGPIPE or end-of-file. Others report a peer's death.
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


class RingWriter:
    def __init__(self, link_id: int, peer_pid: int) -> None:
        """Makes the ring, or raises OSError if the system has none to give or the peer could not open it."""
        # The kernel hides the descriptors of undumpable processes, and a sandbox may hide everyone's.
        os.readlink(f"/proc/{peer_pid}/exe")
        if os.stat("/proc/self/fd").st_uid != os.geteuid():
            raise PermissionError("this process is not dumpable")
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as temporary:
            self.memory_fd = linux.memfd_create(_name(link_id))
            opened.callback(os.close, self.memory_fd)
            for end in os.pipe():
                temporary.callback(os.close, end)
            self.pipe_fd = _open_pipe(f"/proc/self/fd/{end}")
            opened.callback(os.close, self.pipe_fd)
            if fcntl.fcntl(self.pipe_fd, fcntl.F_GETPIPE_SZ) < _PIPE_BYTES:
                fcntl.fcntl(self.pipe_fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            os.ftruncate(self.memory_fd, WINDOW_BYTES)
            self._memory = opened.enter_context(mmap.mmap(self.memory_fd, WINDOW_BYTES))
            self.close = opened.pop_all().close

    def write(self, position: int, header: bytes, data: Buffer, cost: int) -> int:
        """Writes a message, and returns the position after it. The peer reads it once `pipe_fd` has got a byte."""
        memory, start = self._memory, position % WINDOW_BYTES
        if start + cost > WINDOW_BYTES:
            _RECORD.pack_into(memory, start, _WRAP, 0)
            position, start = position + WINDOW_BYTES - start, 0
        _RECORD.pack_into(memory, start, len(data), len(header))
        start += _DATA_OFFSET
        stop = start + len(data)
        memory[start:stop] = data
        memory[stop : stop + len(header)] = header
        return position + cost

    def write_end(self, position: int) -> None:
        _RECORD.pack_into(self._memory, position % WINDOW_BYTES, _END, 0)


class RingReader:
    def __init__(self, link_id: int, pid: int, memory_fd: int, pipe_fd: int) -> None:
        """Opens the sender's ring, or raises OSError if the sender has gone."""
        memory_path, pipe_path = f"/proc/{pid}/fd/{memory_fd}", f"/proc/{pid}/fd/{pipe_fd}"
        ours = os.readlink(memory_path).startswith(f"/memfd:{_name(link_id)}")
        if not (ours and os.readlink(pipe_path).startswith("pipe:")):
            raise FileNotFoundError(memory_path)
        with open(memory_path, "rb") as file:
            self._memory = memoryview(mmap.mmap(file.fileno(), WINDOW_BYTES, prot=mmap.PROT_READ))
        self.pipe_fd = _open_pipe(pipe_path)
        self.position = 0
        self.num_unread = 0  # of those that have been counted
        self._bytes: list[bytes] = []
        self._read_args = ([self.pipe_fd], [_TURN_MESSAGES])

    def take_count(self) -> int:
        """Returns how many more messages may be read. Call it when the pipe is readable."""
        # In one step: Ctrl-C between reading and storing would leave this side behind for good.
        self._bytes += map(os.read, *self._read_args)
        return self.count_bytes()

    def count_bytes(self) -> int:
        """Counts the bytes that `take_count` has read, even if that was interrupted."""
        count = len(self._bytes[0]) if self._bytes else 0
        self.num_unread += count
        del self._bytes[:]
        return count

    def read(self) -> tuple[bytes, memoryview] | None:
        """Returns the next header and data, or None at the link's end."""
        memory, start = self._memory, self.position % WINDOW_BYTES
        size, header_size = _RECORD.unpack_from(memory, start)
        if size == _WRAP:
            self.position += WINDOW_BYTES - start
            return self.read()
        if size == _END:
            return None
        self.position += cost_of(size, header_size)
        self.num_unread -= 1
        start += _DATA_OFFSET
        stop = start + size
        return bytes(memory[stop : stop + header_size]), memory[start:stop]

    def close(self) -> None:
        os.close(self.pipe_fd)  # the mapping goes with the last view of it
