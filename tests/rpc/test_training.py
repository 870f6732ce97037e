"""`DistributedOptimizer`, `RemoteModule` and `DistributedDataParallel`, beside the same model in one process."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from elaunch import rpc
from elaunch.rpc import autograd
from elaunch.rpc.nn import RemoteModule
from elaunch.rpc.optim import DistributedOptimizer
from tests.rpc.world import echo, error_of, in_world

pytestmark = pytest.mark.slow  # four workers import torch


@in_world()
def test_a_split_model_trains_to_the_same_weights():
    torch.manual_seed(0)
    for optimizer_class, options in [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {})]:
        whole = [nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(1, 1)]
        # The two sides add in different orders, and training magnifies float32's rounding.
        whole = [part.double() for part in whole]
        places = ["worker1", "rank:2/cpu", "worker3"]
        table, hidden, unused = map(RemoteModule, places, [echo] * 3, [(whole[n],) for n in (0, 1, 3)])
        head = copy.deepcopy(whole[2])
        rrefs = [*table.remote_parameters(), *hidden.remote_parameters(), *map(rpc.RRef, head.parameters())]
        rrefs += unused.remote_parameters()
        parameters = [parameter for part in whole for parameter in part.parameters()]
        split, reference = (
            DistributedOptimizer(optimizer_class, rrefs, 0.1, **options),
            optimizer_class(parameters, 0.1, **options),
        )
        for step in range(4):
            batch = torch.randint(10, (2, 5))
            with autograd.context() as context_id:
                futures = [hidden.forward_async(table(part)) for part in batch[: 1 + step % 2]]
                autograd.backward(context_id, [head(torch.cat(rpc.wait_all(futures))).square().sum()])
                split.step(context_id)
            reference.zero_grad()
            whole[2](whole[1](whole[0](batch[: 1 + step % 2]))).square().sum().backward()
            reference.step()
        assert_close([rref.to_here() for rref in rrefs], parameters)
        assert head.weight.grad is None


class Failing(torch.optim.SGD):
    def step(self):
        raise ValueError("no step today")


@in_world()
def test_the_optimizer_reports_errors():
    rrefs = RemoteModule("worker1", nn.Linear, (2, 2)).remote_parameters()
    assert "Wrap a local parameter" in error_of(DistributedOptimizer, Failing, [torch.ones(1)])
    assert "Invalid learning rate" in error_of(DistributedOptimizer, Failing, rrefs, lr=-1)
    optimizer = DistributedOptimizer(Failing, rrefs)
    with autograd.context() as context_id, pytest.raises(ValueError, match="no step today"):
        optimizer.step(context_id)
    assert "Could not find autograd context" in error_of(optimizer.step, context_id)


@in_world()
def test_a_remote_module_travels_and_refuses_what_would_do_nothing():
    dropout = RemoteModule("worker1", nn.Dropout, kwargs={"p": 1.0})
    assert rpc.rpc_sync(2, dropout, (torch.ones(1),)).item() == 0
    assert nn.Sequential(dropout).eval()(torch.ones(1)).item() == 1
    same = RemoteModule.init_from_module_rref("worker1/cpu", dropout.get_module_rref())
    assert same.train()(torch.ones(1)).item() == 0 and "worker1" in repr(same)
    assert "remote_parameters" in error_of(dropout.parameters)
    assert "get_module_rref" in error_of(dropout.state_dict)
    assert "only be pickled when using RPC" in error_of(pickle.dumps, dropout)
    assert "instance of <class nn.Module>" in error_of(RemoteModule("worker1", list))
    assert "Unknown destination" in error_of(RemoteModule, "nobody/cpu", nn.ReLU)
    for wrong in ("", "worker1/", "/cpu", "worker1/cpu/0", 1):
        assert "Could not parse remote_device" in error_of(RemoteModule, wrong, nn.ReLU)


def train_replica(path, as_views):
    rank = rpc.get_worker_info().id
    torch.distributed.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    try:
        replica = DistributedDataParallel(nn.Linear(1, 1, bias=False), gradient_as_bucket_view=as_views)
        seen = []
        for step in (1, 2, 3):
            x = torch.tensor([step * (rank + 1.0)], requires_grad=True)
            with autograd.context() as context_id:
                autograd.backward(context_id, [replica(rpc.rpc_sync(2, torch.mul, (x, 2))).sum()])
                seen.append(autograd.get_gradients(context_id))
            assert_close(seen[-1][x], 2 * replica.module.weight[0])
        assert replica.module.weight.grad is None
        return [gradients[replica.module.weight].item() for gradients in seen]
    finally:
        replica = None  # or torch may end gloo's threads while it holds the GIL, which they need
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("as_views", [False, True])
def test_data_parallel_replicas_average_their_gradients(world, tmp_path, as_views):
    assert world.init().run_on([0, 1], train_replica, tmp_path / "group", as_views) == [[3, 6, 9]] * 2


@in_world()
def test_torchs_own_parts_say_what_to_change():
    from torch.distributed import autograd as theirs
    from torch.distributed.optim import DistributedOptimizer as TheirOptimizer

    future = rpc.rpc_async(1, echo, (1,))
    for wait in (torch.futures.wait_all, torch.futures.collect_all):
        assert "Use rpc.wait_all and rpc.collect_all" in error_of(wait, [future])
    rrefs = [rpc.RRef(torch.ones(1))]
    assert "Use elaunch.rpc.optim.DistributedOptimizer" in error_of(TheirOptimizer, torch.optim.SGD, rrefs)
    with pytest.warns(UserWarning, match="dist_autograd is from .* Use elaunch.rpc.autograd"):
        assert "already initialized" in error_of(
            exec, "rpc.init_rpc('a')", {"rpc": rpc, "dist_autograd": theirs}
        )


def profiled_calls():
    with torch.autograd.profiler.record_function("step"):
        rpc.rpc_sync(1, torch.add, (torch.ones(7), 1))
    rpc.rpc_async(2, echo, (1,)).wait()
    rpc.remote(1, echo, (1,)).to_here()


@in_world()
def test_calls_appear_in_torchs_profilers():
    sync = "rpc_sync#aten::add(worker0 -> worker1)"
    names = [sync, "rpc_async#echo(worker0 -> worker2)", "rpc_remote#echo(worker0 -> worker1)"]
    with torch.profiler.profile() as profile:
        profiled_calls()
    with torch.autograd.profiler_legacy.profile(record_shapes=True) as legacy:
        profiled_calls()
    for events in (profile.events(), legacy.function_events):
        by_name = {event.name: event for event in events}
        assert {*names, "to_here#(worker0)->(worker1)"} <= by_name.keys()
        assert by_name[sync].cpu_parent.name == "step"
    remote = by_name[f"{sync}#remote_op: aten::add"]
    assert (remote.node_id, remote.input_shapes[0]) == (1, [7])
