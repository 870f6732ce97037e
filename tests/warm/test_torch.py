"""Real DDP through warm restarts."""

import textwrap

import pytest

from tests.warm.rig import NOTE_FILES_RUN, Job

KILLS, STEPS_A_ROUND = 10, 7

TRAINING = f"""
    import hashlib, torch, torch.distributed as dist
    unseeded = torch.rand(1).item()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.2), torch.nn.Linear(32, 1))
    optimizer, first_step = torch.optim.Adam(model.parameters()), 0
    torch.manual_seed(RANK)
    checkpoint = f"{{sys.argv[1]}}-{{RANK}}"
    if os.path.exists(checkpoint):
        weights, moments, generator, first_step = torch.load(checkpoint)
        model.load_state_dict(weights), optimizer.load_state_dict(moments), torch.set_rng_state(generator)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    loaded = [path for path in ran if path.endswith(("/torch/__init__.py", "/_dynamo/__init__.py"))]
    for step in range(first_step + 1, {(KILLS + 1) * STEPS_A_ROUND} + 1):
        inputs = torch.randn(16, 8)
        optimizer.zero_grad()
        (parallel(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        if step % 5 == 0:
            torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), step], checkpoint)
        if sys.argv[1] == "killed" and ROUND < {KILLS} and step == (ROUND + 1) * {STEPS_A_ROUND}:
            tell("up", unseeded=unseeded, loaded=loaded)
            wait_for("never")
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()
    tell("up", unseeded=unseeded, loaded=loaded, weights=hashlib.sha256(weights).hexdigest())
    dist.barrier()
    del parallel  # or torch may end gloo's threads while it holds the GIL, which they need
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ddp_killed_ten_times_ends_with_the_same_weights(lab):
    script = lab.script(NOTE_FILES_RUN + textwrap.dedent(TRAINING))
    calm = lab.run("--nproc-per-node=2", "--max-restarts=1", script, "calm").told("up")
    job = Job(lab, "--warm=always", script, "killed")  # from the list that the first run left

    rounds = [job.restart() for _ in range(KILLS)]
    job.finish()

    assert [worker["weights"] for worker in rounds[-1]] == [worker["weights"] for worker in calm]
    workers = [worker for round in rounds for worker in round]
    assert job.agent.stderr.count(", warm, after") == KILLS
    assert [len(worker["loaded"]) for worker in calm + workers] == [2, 2] + [0] * len(workers)
    assert len({worker["unseeded"] for worker in workers}) == len(workers)
