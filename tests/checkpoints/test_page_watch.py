"""A copy that is made while the script runs counts only if nothing has happened to the memory that it was read from."""

import ctypes
import mmap
import os
import signal

import pytest
import torch

from elaunch import linux
from elaunch.checkpoint.copying import Copying
from elaunch.checkpoint.objects import Encoded
from elaunch.checkpoint.page_watch import page_watch

pytestmark = pytest.mark.skipif(not page_watch(), reason="this kernel cannot watch pages, so no copy waits")

SIZE = 8 * 2**20
FATES = {
    "is written": lambda memory: memory.__setitem__(SIZE // 2, 7),
    "is discarded": lambda memory: memory.madvise(mmap.MADV_DONTNEED),
    "is unmapped": lambda memory: memory.close(),
    "loses its end": lambda memory: memory.resize(SIZE - mmap.PAGESIZE),
}


@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize("pages", ["unused", "small", "huge"])
def test_whatever_happens_to_watched_memory_is_noticed(fate, pages):
    watch, memory, copy = page_watch(), mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE), mmap.mmap(-1, SIZE)
    address, target = (ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in (memory, copy))
    if pages != "unused":
        memory.write(b"x" * SIZE)
    if pages == "huge":
        linux.make_huge_pages(address, SIZE)
    span = address, SIZE
    assert watch.begin(span)
    linux.read_own_memory([(target, address, SIZE)])
    assert not watch.was_written(span)
    FATES[fate](memory)
    assert watch.was_written(span)
    watch.end(span)


def test_a_forked_child_does_not_wait_for_its_parents_copy():
    encoded = Encoded(torch.ones(2**17))
    copying = Copying(encoded.payload(0), None, encoded.arrays, encoded.arrays)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        copying.hold_training()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and copying.spans and not copying.finish()
