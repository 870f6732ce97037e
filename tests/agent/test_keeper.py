import asyncio
import os
import signal

import psutil

from elaunch.agent.processes import tree
from elaunch.agent.processes.keeper import Keeper


def test_a_sweep_that_is_cut_short_still_waits_until_the_processes_are_gone():
    async def scenario():
        keeper, order = Keeper(print), []
        try:
            pid = await keeper.spawn(["sleep", "100"], os.environ, [])
            keeper.exit_of(pid).add_done_callback(lambda _: order.append("exited"))

            async def sweep(patience_s):
                await keeper.sweep([pid], patience_s)
                order.append("swept")

            await asyncio.wait_for(asyncio.gather(sweep(100), sweep(0)), 60)
        finally:
            await keeper.close()
        return order

    assert asyncio.run(scenario()) == ["exited", "swept", "swept"]


def test_a_process_whose_parent_ends_just_then_is_still_known_as_a_descendant(monkeypatch):
    parents = {7: iter([8, os.getpid()]), 8: iter([0])}
    with monkeypatch.context() as patch:
        patch.setattr(tree, "parent_of", lambda pid: next(parents[pid]))
        patch.setattr(tree, "state_of", lambda pid: "")
        assert tree.is_descendant(7)
    assert not tree.is_descendant(os.getppid()) and not tree.is_descendant(os.getpid())


def test_a_signal_after_the_end_starts_no_new_keeper():
    async def scenario():
        before = set(psutil.Process().children())
        keeper = Keeper(print)
        await keeper.close()
        keeper.signal([], signal.SIGUSR1)
        assert set(psutil.Process().children()) <= before

    asyncio.run(scenario())
