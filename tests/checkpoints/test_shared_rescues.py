"""Nodes that share their working directory rescue into one place, and one that fails there harms no other's part."""

import errno
import os
import shutil

import pytest

from elaunch.checkpoint.commands import run_rules
from elaunch.checkpoint.records import Blob, CheckpointId, RankShare, WritingRun
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules.folder import CallStorage, FolderRules, Place, Writer
from elaunch.checkpoint.storage import LocalFolder

pytestmark = pytest.mark.usefixtures("no_fsync")

STEP, RUN = CheckpointId(1, 0, 1, "0000000a", 1, 2), WritingRun("0000000a", 1, "", "0000000a")


def rescue(folder, node, ranks, midway=lambda rank: None, is_alone=False):
    """Return where the node has put its shares. `midway` is called in the middle of each in the shared place."""
    shared, own = Place(bytes(folder / "shared")), Place(bytes(folder / node), private=True)

    async def work(tasks):
        async def write(place):
            for rank in ranks:

                def content(_, rank=rank):
                    yield b"x"
                    if place == shared:
                        midway(rank)
                    yield b"y"

                share = RankShare(rank, (Blob(f"rank-{rank}.pickle", 2),))
                await tasks.do(CallStorage(place, Repository.write, (STEP, RUN, share, content, True)))

        rules = FolderRules(tasks, Place(bytes(folder / "stored")), Writer(node, None, (shared, own)))
        return await rules.rescue(STEP, ranks, write, is_alone)

    return folder / os.fsdecode(run_rules(work).path)


def fill_up(at):
    def midway(rank):
        if rank == at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return midway


def assert_loads(place):
    repository = Repository(LocalFolder(str(place)))
    assert repository.scan().whole() == [STEP]
    assert [repository.verify(STEP, rank).size for rank in (0, 1)] == [2, 2]


@pytest.mark.parametrize("at", [0, 1])
def test_a_node_that_fails_leaves_what_another_has_finished(tmp_path, at):
    places = []

    def midway(rank):
        if rank == at:
            places.append(rescue(tmp_path, "b", [0, 1]))
        fill_up(at)(rank)

    places.append(rescue(tmp_path, "a", [0, 1], midway))
    assert [place.name for place in places] == ["shared", "a"]
    for place in places:
        assert_loads(place)


@pytest.mark.parametrize("at", [0, 1])
def test_a_node_notices_that_another_has_removed_what_it_was_writing(tmp_path, at):
    places = []

    def midway(rank):
        if rank == at:
            places.append(rescue(tmp_path, "a", [0, 1], fill_up(at)))

    places.append(rescue(tmp_path, "b", [0, 1], midway))
    for place in places:
        assert_loads(place)


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_parts_can_be_copied_together_in_any_order(tmp_path, order, is_alone):
    places = [rescue(tmp_path, "a", [0]), rescue(tmp_path, "b", [1], fill_up(1), is_alone)]
    for place in places[::order]:
        shutil.copytree(place, tmp_path / "stored", dirs_exist_ok=True)
    assert_loads(tmp_path / "stored")


def test_a_node_that_is_alone_gives_back_all_the_room_that_it_took(tmp_path):
    assert_loads(rescue(tmp_path, "a", [0, 1], fill_up(1), is_alone=True))
    assert not list((tmp_path / "shared").iterdir())
