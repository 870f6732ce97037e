"""`steps()` with numpy alone, under real agents."""

import signal

import pytest

from tests.support.agents import etcd_flags

COUNTING = """
    import numpy as np
    from elaunch.collectives import Group
    from elaunch.training import ElasticSampler, steps

    group, state = Group.from_env(), {"sum": np.zeros(int(sys.argv[1]))}
    sampler = ElasticSampler(100, batch_size=4 * WORLD)
    for step in steps(1_000_000 // WORLD, state=state, sampler=sampler):
        assert state["sum"][0] == 4 * (step - 1) and "torch" not in sys.modules
        state["sum"] += group.all_reduce(np.array(len(sampler.indices(step))), "sum")
        tell("step", step=step)
        time.sleep(0.02)
    tell("ended")
"""


@pytest.mark.slow
def test_planned_stops_lose_no_step_and_a_resize_keeps_what_was_computed_from_the_size(lab, etcd):
    flags = ["--nnodes=1:2", "--rdzv-conf=quiet_window=0.2", "--checkpoint-dir=saved", *etcd_flags(etcd)]
    command = [*flags, lab.script(COUNTING), 1]
    first = lab.start(*command)
    first.wait_told("step", step=5)
    second = lab.start(*command)
    first.wait_told("step", 5, world=2)
    first.wait_said("the job keeps its 1000000")
    first.wait_said("sampler.batch_size from 4 to 8. It follows the world size")
    second.signal(signal.SIGTERM)
    first.wait_told("step", 5, round=first.told("step", world=2)[-1]["round"] + 1)
    first.signal(signal.SIGTERM)
    assert [first.wait(), second.wait()] == [143, 143]
    taken = [told["step"] for told in first.told("step")]
    assert taken == list(range(1, len(taken) + 1))
    assert not first.told("ended")


@pytest.mark.optin
def test_restarts_do_not_replace_a_checkpoint_that_does_not_fit(lab):
    script = lab.script("""
        import numpy as np
        from elaunch.training import steps
        for step in steps(int(sys.argv[1]), weights=np.zeros(int(sys.argv[1]))):
            tell("step")
    """)
    lab.run("--checkpoint-dir=saved", script, 3)
    before = sorted(lab.folder.glob("saved/step-*/*"))
    agent = lab.run("--checkpoint-dir=saved", "--max-restarts=4", script, 5, status=1)
    assert "weights has the shape (5,), and was saved as (3,)" in agent.stderr
    assert not agent.told("step")
    assert sorted(lab.folder.glob("saved/step-*/*")) == before


def test_a_second_loop_is_refused(lab):
    script = lab.script("from elaunch.training import steps; list(steps(2)); steps(4)")
    assert "steps() has been called before" in lab.run(script, status=1).stderr


@pytest.mark.optin
def test_a_long_loop_that_prints_nothing_is_no_hang_but_a_stuck_step_is(lab):
    script = lab.script("""
        from elaunch.training import steps
        for step in steps(50):
            time.sleep(0.5)
            if step == 50:
                tell("stuck")
                wait_for("never")
    """)
    assert lab.run("--hang-timeout=20", script, status=124).told("stuck")


@pytest.mark.slow
def test_a_later_run_with_the_same_id_takes_the_new_settings_in_any_round(lab):
    script = lab.script("""
        from elaunch.training import ElasticSampler, steps

        WORLD == 2 and ROUND == 0 and os.kill(os.getpid(), 9)
        sampler = ElasticSampler(100, int(sys.argv[1]))
        for step in steps(WORLD, sampler=sampler):
            tell("step", batch=sampler.batch_size)
    """)
    command = ["--rdzv-id=job", "--checkpoint-dir=saved", "--max-restarts=1", script]
    lab.run(*command, 4)
    agent = lab.run("--nproc-per-node=2", *command, 8)
    assert [told["batch"] for told in agent.told("step")] == [8, 8]
    assert "the number of steps from 1 to 2" in agent.stderr


@pytest.mark.optin
def test_a_slow_resume_is_no_hang(lab):
    script = lab.script("""
        from elaunch import checkpoint
        from elaunch.training import steps

        def slow(call):
            return lambda *args, **options: (time.sleep(8), call(*args, **options))[1]

        class Reader:
            state_dict, load_state_dict = dict, slow(lambda *_: None)

        if sys.argv[1] == "2":
            checkpoint.latest, checkpoint.Saved.load = slow(checkpoint.latest), slow(checkpoint.Saved.load)
        for step in steps(int(sys.argv[1]), reader=Reader()):
            tell("step", step=step)
    """)
    lab.run("--checkpoint-dir=saved", script, 1)
    assert lab.run("--checkpoint-dir=saved", "--hang-timeout=4", script, 2).told("step", step=2)


@pytest.mark.optin
def test_batches_that_were_cut_for_the_new_size_are_never_trained_on(lab, etcd):
    script = lab.script("""
        from elaunch.training import ElasticSampler, steps

        sampler = ElasticSampler(100, batch_size=4 * WORLD)
        batches = iter(sampler)
        batch = next(batches)  # A loader's workers fetch ahead like this.
        for step in steps(10**6, sampler=sampler):
            tell("step", samples=len(batch) * WORLD)
            batch = next(batches)
            time.sleep(0.02)
    """)
    command = ["--nnodes=1:2", "--rdzv-conf=quiet_window=0.2", *etcd_flags(etcd), script]
    first = lab.start(*command)
    first.wait_told("step", 3)
    lab.start(*command)
    first.wait_said("already taken batches")
    first.wait_told("step", round=2, world=1)
    assert {told["samples"] for told in first.told("step")} == {4}
