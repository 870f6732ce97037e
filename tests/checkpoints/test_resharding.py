"""FSDP2 through torch's distributed checkpoint, on nodes that come and go and share no disk."""

import signal

import pytest

from tests.checkpoints.rig import start_nodes, wait_safe

SCRIPT = """
    import hashlib, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard
    from elaunch import checkpoint

    dist.init_process_group("gloo")
    model = torch.nn.Sequential(torch.nn.Linear(8, 17), torch.nn.ReLU(), torch.nn.Linear(17, 5))
    for part in (model[0], model[2], model):
        fully_shard(part)
    optimizer = torch.optim.Adam(model.parameters())
    def state():
        return dict(zip(("weights", "moments"), get_state_dict(model, optimizer)))
    def digest():
        moments = [each[name] for each in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
        whole = (tensor.detach().full_tensor().numpy().tobytes() for tensor in (*model.parameters(), *moments))
        return hashlib.sha256(b"".join(whole)).hexdigest()

    if saved := checkpoint.latest():
        dcp.load(loaded := state(), checkpoint_id=saved.url)
        set_state_dict(model, optimizer, model_state_dict=loaded["weights"], optim_state_dict=loaded["moments"])
    tell("up", digest=digest())
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    with checkpoint.writing(WORLD) as files:
        dcp.save(state(), checkpoint_id=files.url)
    tell("saved", digest=digest())
    wait_for("never")
"""


@pytest.mark.optin
@pytest.mark.timeout(400)
def test_three_nodes_become_two_and_then_four_with_equal_tensors(lab, etcd):
    flags = ["--rdzv-conf=lease_ttl=10,quiet_window=10", lab.script(SCRIPT)]
    (first, lost, _), another = start_nodes(lab, etcd, 3, *flags, nnodes="2:4")

    def resize(size, new_size, disturb):
        wait_safe(first, size)
        (saved,) = first.wait_told("saved", world=size)
        disturb()
        assert first.wait_told("up", world=new_size)[0]["digest"] == saved["digest"]
        return saved["digest"]

    assert resize(3, 2, lambda: lost.signal_node(signal.SIGKILL)) != resize(
        2, 4, lambda: (another(), another())
    )
