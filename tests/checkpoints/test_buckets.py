"""The calls of a script, on a real S3 server."""

import importlib.util
import itertools
import os
import sys

import numpy as np
import pytest

from elaunch import ConfigError, checkpoint
from elaunch.agent.checkpoints.buffers import SharedBuffer
from elaunch.checkpoint import objects
from elaunch.checkpoint import s3 as s3_module
from elaunch.checkpoint.bucket import PART_BYTES, Bucket
from elaunch.checkpoint.layout import record_key
from elaunch.checkpoint.records import CheckpointId, Damaged, WritingRun
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules.folder import Place
from elaunch.folders import named_folder
from tests.checkpoints.conftest import set_everywhere
from tests.checkpoints.rig import STATES, stored_steps
from tests.support.s3 import KEY, SECRET
from tests.support.waiting import free_port, wait_until

LARGE = np.arange(PART_BYTES // 4 + 1000, dtype=np.float64)
ODD_NAMES = ["a b#c?d%20e+f.txt", "café/ü&=.bin", "empty"]


def steps_in(s3, bucket):
    return sorted({int(key.split("step-")[1][:9]) for key in s3.keys(bucket) if "/step-" in key})


def test_objects_and_files_come_back_and_old_steps_go(s3, bucket, new_run):
    checkpoint.save(1, {"large": LARGE, "none": np.zeros(0)})
    np.testing.assert_array_equal(new_run().load()["large"], LARGE)
    for step in (2, 3, 4, 5):
        with checkpoint.writing(step) as files:
            for folder in ("café", "nothing"):
                (files.path / folder).mkdir()
            for name in ODD_NAMES:
                (files.path / name).write_text(name * (name != "empty"))
    path = new_run().path
    assert [(path / name).read_text() for name in ODD_NAMES] == [*ODD_NAMES[:2], ""]
    assert (path / "nothing").is_dir() and steps_in(s3, bucket.name) == [3, 4, 5]
    assert not os.path.exists("s3:") and not os.path.exists("rescued-checkpoints")


def test_a_range_of_a_file_is_all_that_is_fetched(bucket, new_run):
    import fsspec

    with checkpoint.writing(1) as files:
        (files.path / "large").write_bytes(LARGE.tobytes())
    saved, before = new_run(), bucket.bytes_read
    with fsspec.open(f"{saved.url}/large") as file:
        file.seek(8 * 2_000_000)
        assert np.frombuffer(file.read(8))[0] == 2_000_000
    assert bucket.bytes_read - before < LARGE.nbytes / 10


@pytest.mark.parametrize(
    "refusal",
    [(503, "SlowDown"), (400, "ExpiredToken"), (403, "AccessDenied"), (500, "InternalError")],
    ids=lambda each: each[1],
)
@pytest.mark.slow("Denied", "Internal")
def test_no_refusal_is_taken_for_an_empty_bucket_or_for_damage(bucket, new_run, monkeypatch, refusal):
    checkpoint.save(1, 1)
    checkpoint.save(2, 2)
    for first in itertools.count():
        calls = itertools.count()
        bucket.refuse = lambda *_, calls=calls, first=first: refusal if next(calls) >= first else None
        try:
            assert new_run().load() == 2
            break
        except checkpoint.CheckpointError as error:
            assert KEY not in str(error) and "damaged" not in str(error)
            assert refusal[1] in str(error) or str(refusal[0]) in str(error)
    assert first > 8


@pytest.mark.parametrize("where", ["list-type", "step-"])
def test_a_page_that_is_no_listing_is_not_taken_for_an_empty_one(bucket, new_run, where):
    checkpoint.save(1, 1)
    bucket.refuse = lambda _, path: (200, "InternalError") if "list-type" in path and where in path else None
    with pytest.raises(checkpoint.CheckpointError, match="cannot read s3://"):
        new_run()


def test_white_space_around_credentials_is_no_part_of_them(bucket, new_run, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, os.environ[name] + "\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.url + " ")
    checkpoint.save(1, 1)
    assert new_run().step == 1


def test_a_forked_child_is_refused_and_harms_nobody(bucket, new_run):
    checkpoint.save(1, 1)
    saved = new_run()
    if not (pid := os.fork()):
        try:
            saved.load()
        except checkpoint.CheckpointError as error:
            os._exit(0 if "forked process" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0 and saved.load() == 1


def test_throttling_is_waited_out_in_the_middle_of_an_upload(bucket, new_run, monkeypatch):
    set_everywhere(monkeypatch, READ_PATIENCE_S=30, WRITE_PATIENCE_S=30)
    calls = itertools.count()
    bucket.refuse = lambda *_: (503, "SlowDown") if next(calls) % 3 == 0 else None
    checkpoint.save(1, LARGE)
    np.testing.assert_array_equal(new_run().load(), LARGE)


@pytest.mark.slow
def test_a_listing_whose_second_page_fails_is_no_listing(s3, bucket, new_run):
    checkpoint.save(1, 1)
    for number in range(1000):  # These come before the steps, and fill a page.
        s3.client.put_object(Bucket=bucket.name, Key=f"run 7/a{number}", Body=b"")
    assert new_run().step == 1
    bucket.refuse = lambda _, path: (500, "InternalError") if "continuation-token" in path else None
    with pytest.raises(checkpoint.CheckpointError, match="cannot read s3://"):
        new_run()


def test_credentials_that_expire_are_read_again(bucket, new_run, monkeypatch, tmp_path):
    def write_credentials(secret):
        (tmp_path / "credentials").write_text(
            f"[job]\naws_access_key_id={KEY}\naws_secret_access_key={secret}\n"
        )

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "job")
    monkeypatch.setattr(s3_module, "REREAD_S", 0)
    write_credentials(SECRET)
    checkpoint.save(1, 1)
    write_credentials("a-secret-that-has-expired")
    with pytest.raises(checkpoint.CheckpointError, match="SignatureDoesNotMatch") as raised:
        wait_until(lambda: not new_run(), "the old credentials to be dropped")
    assert KEY not in str(raised.value) and "has-expired" not in str(raised.value)
    write_credentials(SECRET)
    set_everywhere(monkeypatch, READ_PATIENCE_S=30)
    assert new_run().step == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ELAUNCH_CHECKPOINT_DIR": "s3://no-such-bucket/run"}, "NoSuchBucket"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{port}"}, "refused"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "credentials"),
        ({"AWS_PROFILE": "unknown"}, "ProfileNotFound"),
    ],
    ids=["bucket", "endpoint", "keys", "profile"],
)
def test_a_bucket_that_cannot_be_reached_names_the_cause(bucket, monkeypatch, changes, cause):
    for name, value in changes.items():
        monkeypatch.setenv(name, value.format(port=free_port()))
    with pytest.raises(checkpoint.CheckpointError, match=cause):
        checkpoint.latest()


def test_a_save_that_the_bucket_will_not_take_is_written_to_the_node(s3, bucket, new_run):
    checkpoint.save(1, 1)
    bucket.refuse = lambda method, _: (403, "AccessDenied") if method == "PUT" else None
    with pytest.raises(
        checkpoint.CheckpointError, match=r"step 2 is not in storage.*AccessDenied.*same name"
    ):
        checkpoint.save(2, 2)
    assert stored_steps("rescued-checkpoints") == [2] and new_run().step == 1


def test_an_abandoned_upload_goes_when_the_key_is_put_or_deleted(s3, bucket):
    def uploads():
        return s3.client.list_multipart_uploads(Bucket=bucket.name, Prefix="run/key").get("Uploads", [])

    storage = Bucket(f"s3://{bucket.name}/run")
    for finish in (
        lambda: storage.put("key", [LARGE.tobytes()], size=LARGE.nbytes),
        lambda: storage.delete("key", size=LARGE.nbytes),
    ):
        s3.client.create_multipart_upload(Bucket=bucket.name, Key="run/key")
        assert uploads()
        finish()
        assert not uploads()


@pytest.mark.parametrize("refused", ["uploads", "uploadId"])
def test_uploads_that_may_not_be_aborted_are_said_once(s3, bucket, capsys, refused):
    s3.client.create_multipart_upload(Bucket=bucket.name, Key="run/key")
    bucket.refuse = lambda _, path: (403, "AccessDenied") if refused in path else None
    for _ in range(2):
        Bucket(f"s3://{bucket.name}/run").delete("key", size=LARGE.nbytes)
    (said,) = capsys.readouterr().err.splitlines()
    assert "(AccessDenied)" in said and "s3:AbortMultipartUpload" in said and KEY not in said


def test_a_share_that_is_damaged_in_memory_replaces_nothing_in_the_bucket(s3, bucket):
    payload, place = objects.Encoded(LARGE).payload(0), Place(f"s3://{bucket.name}".encode())
    run, step = WritingRun("0" * 8, 1, "job", "0" * 8), CheckpointId(1, 0, 1, "0" * 8, 1, 1)
    buffer = SharedBuffer.reserve(payload.share.size)
    for piece, offset in payload.pieces():
        piece.copy_to(buffer.data(offset, piece.size))
    buffer.stamp_as(step, payload.share)
    buffer.write(step, 0, place, run, 60)
    record = Repository(storage := Bucket(str(place))).record(step, 0)
    storage.delete(record_key(step, 0))  # as if another node had not finished yet
    buffer.data(1000, 1)[0] ^= 1
    with pytest.raises(Damaged):
        buffer.write(step, 0, place, run, 60)
    assert record_key(step, 0) not in s3.keys(bucket.name)
    buffer.free()
    loaded = SharedBuffer.reserve(payload.share.size, to_load=True)
    loaded.load(place, record)
    assert (
        loaded.checked(step, 0)[1] == record.share and os.fstat(loaded.fd).st_blocks * 512 >= loaded.capacity
    )
    loaded.free()


def test_a_put_whose_source_fails_leaves_the_old_object(s3, bucket):
    def failing():
        yield bytes(PART_BYTES + 1)
        raise checkpoint.CheckpointError("the memory has changed")

    storage = Bucket(f"s3://{bucket.name}")
    storage.put("key", [b"old"])
    with pytest.raises(checkpoint.CheckpointError, match="memory has changed"):
        storage.put("key", failing(), size=2 * PART_BYTES)
    assert [bytes(storage.get("key", offset, 9)) for offset in (0, 2, 3, 7)] == [b"old", b"d", b"", b""]


@pytest.mark.slow
def test_ranks_outside_elaunch_agree_through_a_bucket_and_keep_their_own_files(s3, lab):
    script = lab.script(
        f"""{STATES}
saved = checkpoint.latest()
if saved:
    assert (saved.path / "own").read_text() == str(RANK) and (saved.path / "of-1").exists()
    tell("resumed", step=saved.step)
elif checkpoint.due():
    with checkpoint.writing(1) as files:
        for name in ("own", f"of-{{RANK}}"):
            (files.path / name).write_text(str(RANK))
"""
    )
    name = s3.new_bucket()
    env = s3.variables() | {"ELAUNCH_CHECKPOINT_DIR": f"s3://{name}", "WORLD_SIZE": "2", "ELAUNCH_ROUND": "0"}
    env |= {"TORCHELASTIC_RESTART_COUNT": "0"}
    for _ in range(2):
        ranks = [lab.spawn(sys.executable, script, env=env | {"RANK": str(rank)}) for rank in (0, 1)]
        assert [rank.wait() for rank in ranks] == [0, 0]
    assert all(rank.told("resumed", step=1) for rank in ranks)
    assert not [key for key in s3.keys(name) if key.startswith(".elaunch-ranks")]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("S3://b/run7/", "s3://b/run7"), ("gs://b", "gs://b"), ("az://b//x/y z", "az://b/x/y z")],
)
def test_a_url_has_one_spelling(typed, meant):
    assert named_folder("--checkpoint-dir", typed) == meant


@pytest.mark.parametrize(
    "typed",
    [
        "s3://key:hunter2@b/x",
        "az://b/x?sig=hunter2",
        "https://hunter2/x",
        "s3://",
        "s3://b/../hunter2",
        "s3://b/\n",
        "s3:/b/hunter2",
    ],
)
def test_a_bad_url_is_refused_and_never_repeated(typed):
    with pytest.raises(ConfigError, match=r"^--checkpoint-dir .* Give ") as raised:
        named_folder("--checkpoint-dir", typed)
    assert "hunter2" not in str(raised.value)


def test_without_the_client_one_line_names_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="pip install obstore"):
        named_folder("--checkpoint-dir", "s3://b/run")
