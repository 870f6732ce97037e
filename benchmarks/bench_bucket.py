"""A state of 1 GiB, in 64 arrays, on a MinIO server on loopback that shares the machine's cores and disk.

Writing lasts from the return of `save()` until the checkpoint's last small object is in the bucket. Reading is
`latest()` and `load()` in a new job, with the start of its holder and the checksums. The peer is obstore with its
defaults: one `put` of the same bytes, and one `get` into memory. They take turns three times, and each figure is the
median.

The download is the part of reading that corresponds to the peer's `get`: the parallel ranges and their checksum. The
rest is starting the holder and the client, and filling two sets of new pages: the holder's, and then the script's.

While the state is written, the script takes steps of 50 ms that sleep, as one that waits for a GPU does.
"""

import sys
from statistics import median

from benchmarks.launchers import QUICK, scratch_lab
from benchmarks.results import Row
from tests.support.s3 import S3Server

MIB, TURNS = (128, 1) if QUICK else (1024, 3)
SET_UP = f"""
import numpy as np
from obstore.store import S3Store
store = S3Store(sys.argv[1], client_options={{"allow_http": True}})
def new_state():
    return {{str(number): np.random.default_rng(number).random({MIB} * 2**20 // 64 // 8) for number in range(64)}}
"""
BARE = """
data = np.concatenate(list(new_state().values())).view(np.uint8).data
began_at = time.perf_counter()
store.put("bare", data)
tell("timed", write_s=time.perf_counter() - began_at)
del data
began_at = time.perf_counter()
data = store.get("bare").bytes()
tell("timed", read_s=time.perf_counter() - began_at)
"""
WRITE = """
from elaunch import checkpoint
checkpoint.latest()
checkpoint.save(1, new_state())
began_at, steps_s = time.perf_counter(), []
while not any(each["path"].endswith("rank-0.json") for each in store.list("run").collect()):
    step_began_at = time.perf_counter()
    time.sleep(0.05)
    checkpoint.due()
    steps_s.append(time.perf_counter() - step_began_at)
tell("timed", write_s=time.perf_counter() - began_at, longest_ms=1e3 * max(steps_s))
"""
READ = """
from elaunch import checkpoint
began_at = time.perf_counter()
state = checkpoint.latest().load()
tell("timed", read_s=time.perf_counter() - began_at)
from elaunch.checkpoint.archive import Archive
from elaunch.checkpoint.repository import Repository
archive = Archive(f"s3://{sys.argv[1]}/run")
began_at = time.perf_counter()
archive.call(Repository.verify, archive.newest(), 0)
tell("timed", download_s=time.perf_counter() - began_at)
assert all((each == state[name]).all() for name, each in new_state().items())
"""


def rate(lines, key):
    return MIB / median(line[key] for line in lines if key in line)


def run():
    bare, ours = [], []
    with scratch_lab() as lab, S3Server(lab.folder) as server:
        lab.env |= server.variables()
        for _ in range(TURNS):
            bucket = server.new_bucket()
            flags = ["--warm=off", f"--checkpoint-dir=s3://{bucket}/run"]
            bare += lab.run(
                "--warm=off", "--no-python", sys.executable, lab.script(SET_UP + BARE), bucket
            ).told("timed")
            for script in (WRITE, READ):
                ours += lab.run(*flags, lab.script(SET_UP + script), bucket).told("timed")
    for work, key, bare_key in (
        ("Writing to a bucket", "write_s", "write_s"),
        ("Reading from a bucket, in a new job", "read_s", "read_s"),
        ("The download alone", "download_s", "read_s"),
    ):
        own, peer = rate(ours, key), rate(bare, bare_key)
        yield Row(work, "MiB/s", own, peer, "obstore alone", higher_is_better=True, min_ratio=0.8)
    yield Row(
        "Longest step of 50 ms during a write",
        "ms",
        max(line.get("longest_ms", 0) for line in ours),
        limit=100,
    )
