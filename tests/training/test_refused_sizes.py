"""A DDP job grows into a size that it cannot take, goes back, and ends as an undisturbed one."""

import pytest

from tests.support.agents import etcd_flags

pytestmark = [pytest.mark.optin, pytest.mark.timeout(900)]

TRAINING = """
    import torch, torch.distributed as dist
    from elaunch.training import ElasticSampler, steps

    how = sys.argv[1]
    assert how != "before the group" or WORLD != 2
    dist.init_process_group("gloo")
    assert how != "on one rank" or (RANK, WORLD) != (0, 2)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    data = torch.randn(50, 4)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sampler = ElasticSampler(len(data), batch_size=9)
    for step in steps(400, model=model, optimizer=optimizer):
        loss = (model(data[sampler.indices(step)]) - 1).square().mean()
        assert how != "in the step" or (RANK, WORLD) != (1, 2)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        tell("step", step=step)
        if how != "calm" and WORLD != 3:
            time.sleep(1)
    tell("ended", weights=model.module.weight[0].tolist())
    dist.barrier()
    os._exit(0)
"""


@pytest.mark.parametrize("how", ["before the group", "on one rank", "in the step", "by uneven shares"])
def test_a_refusal_costs_no_restart_and_no_step(lab, etcd, how):
    script = lab.script(TRAINING)
    [calm] = lab.run("--checkpoint-dir=calm", script, "calm").told("ended")
    flags = ["--nnodes=1:3", "--max-restarts=0", "--rdzv-conf=quiet_window=0.2", "--checkpoint-dir=saved"]
    command = [*flags, *etcd_flags(etcd), script, how]
    first = lab.start(*command)
    first.wait_told("step", step=3)
    second = lab.start(*command)
    first.wait_said("seems to refuse 2 nodes")
    first.wait_told("step", 2, round=2, world=1)
    agents = [first, second, lab.start(*command)]
    assert [agent.wait(300) for agent in agents] == [0, 0, 0]
    assert [told["step"] for told in first.told("step") if told["world"] != 2] == list(range(1, 401))
    assert first.told("ended", world=3)[0]["weights"] == pytest.approx(calm["weights"], abs=1e-9)
