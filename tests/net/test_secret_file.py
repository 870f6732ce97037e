import errno
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from elaunch import linux
from elaunch.secret_file import MAX_FILES, NotPrivate, Signs, secret_in

FIRST = f"secret-{os.geteuid()}-0"


def test_nodes_that_start_at_the_same_moment_agree(tmp_path):
    barrier = threading.Barrier(8)

    def start(folder):
        barrier.wait(30)
        return secret_in(str(folder), make=True)

    folders = [tmp_path / str(number) / "new" for number in range(10)]
    with ThreadPoolExecutor(8) as pool:
        found = [set(pool.map(start, [folder] * 8)) for folder in folders]
    assert [len(each) for each in found] == [1] * 10 and len(set.union(*found)) == 10
    assert [os.listdir(folder) for folder in folders] == [[FIRST]] * 10
    assert stat.S_IMODE((folders[0] / FIRST).stat().st_mode) == 0o400


def test_looking_makes_nothing(tmp_path):
    assert secret_in(str(tmp_path / "new"), make=False) is None and not os.listdir(tmp_path)


def moved(path):
    return path.rename(path.with_name("moved"))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.chmod(0o440),
        lambda path: path.chmod(0o402),
        lambda path: os.chown(path, 4242, -1),
        lambda path: path.symlink_to(moved(path)),
        lambda path: shutil.copy2(moved(path), path),
        lambda path: moved(path) and os.mkfifo(path, 0o600),
        lambda path: moved(path) and path.mkdir(0o700),
        lambda path: path.write_text("another private file of this user"),
    ],
    ids=["readable", "writable", "another owner", "link", "copy", "pipe", "folder", "other text"],
)
def test_a_file_that_others_may_know_is_never_used(tmp_path, spoil):
    old = secret_in(str(tmp_path), make=True)
    spoil(tmp_path / FIRST)
    assert secret_in(str(tmp_path), make=False) is None
    assert old != secret_in(str(tmp_path), make=True) == secret_in(str(tmp_path), make=False)


def test_the_search_for_a_free_name_ends(tmp_path):
    for number in range(MAX_FILES):
        (tmp_path / f"{FIRST[:-1]}{number}").touch()
    with pytest.raises(NotPrivate, match="Delete them"):
        secret_in(str(tmp_path), make=True)


def unsupported(*_):
    raise OSError(errno.EOPNOTSUPP, "not supported")


@pytest.mark.parametrize(
    ("call", "stand_in"), [("fchmod", lambda *_: None), ("fchmod", unsupported), ("link", unsupported)]
)
def test_a_mount_without_permissions_or_hard_links_keeps_no_secret(tmp_path, monkeypatch, call, stand_in):
    monkeypatch.setattr(os, call, stand_in)
    with pytest.raises(NotPrivate, match="cannot keep a file private"):
        secret_in(str(tmp_path), make=True)
    assert not os.listdir(tmp_path)


def test_afs_keeps_no_secret_since_it_ignores_a_files_permissions(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "file_system_type", lambda _: 0x5346414F)
    with pytest.raises(NotPrivate, match="cannot keep a file private"):
        secret_in(str(tmp_path), make=True)
    assert not os.listdir(tmp_path)


def test_only_a_new_sign_of_the_same_job_shows_another_node(tmp_path):
    def signs(job_id="job", machine="a"):
        made = Signs(str(tmp_path), b"secret", job_id, machine)
        made.leave()
        return made

    signs()  # That of a killed run.
    ours = signs()
    signs("another job")
    assert ours.look() == (False, False)
    neighbour = signs()
    assert (ours.look(), neighbour.look()) == ((True, False), (False, False))
    neighbour.remove()
    assert ours.look() == (False, False)
    signs(machine="b")
    assert ours.look() == (True, True)
