"""torch's objects, between worker0 and worker1: the others are spared the import."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from elaunch import rpc
from tests.rpc.world import echo, fail, in_world, kept, my_name, open_gate, wait_at_gate


@torch.jit.script
def scripted_add(a: torch.Tensor, b: int) -> torch.Tensor:
    return a + b


@pytest.mark.slow
@in_world()
def test_tensors():
    for side in (4, 200):
        square = torch.arange(side * side, dtype=torch.float32).view(side, side)
        views = [square.t(), square[::2], square[:, 1], square[:1, :1], square[0].expand(3, side)]
        kinds = [
            square.bfloat16(),
            square > 3,
            torch.complex(square, square).conj(),
            square.clone().requires_grad_(),
        ]
        for sent in [square, torch.tensor(7), torch.empty(0, 3), torch.nn.Parameter(square), *views, *kinds]:
            received = rpc.rpc_sync(1, echo, (sent,))
            assert (
                type(received) is type(sent) and received.dtype == sent.dtype and torch.equal(received, sent)
            )
            assert received.is_contiguous() == sent.is_contiguous()
            assert received.requires_grad == sent.requires_grad and received.is_leaf
            assert received.data_ptr() % received.element_size() == 0
            received.detach().zero_()
    first, second = rpc.rpc_sync(1, echo, ([square, square],))
    assert first is second
    assert torch.equal(rpc.rpc_sync(1, echo, (square.to_sparse(),)).to_dense(), square)
    assert torch.equal(rpc.rpc_sync(1, torch.add, (square, 1)), square + 1)
    model = rpc.remote(1, torch.nn.Linear, (side, 2))
    assert torch.equal(model.rpc_sync().forward(square), model.to_here()(square))


@pytest.mark.slow
@in_world()
def test_torchscript_functions_travel_by_name_and_modules_by_value():
    assert rpc.rpc_sync(1, scripted_add, (torch.ones(2), 2)).tolist() == [3, 3]
    assert rpc.remote(1, scripted_add, (torch.ones(1), 4)).to_here().item() == 5
    module = torch.jit.script(torch.nn.Linear(2, 2))
    assert torch.equal(rpc.rpc_sync(1, module, (torch.ones(2),)), module(torch.ones(2)))


def cuda_tensor():
    with FakeTensorMode():  # a tensor that says cuda:0 without needing a GPU
        return torch.empty(2, device="cuda:0")


@pytest.mark.slow
@in_world()
def test_cuda_tensors_are_refused():
    message = r"RPC backend only supports CPU tensors.*Found tensor on device: cuda:0"
    with pytest.raises(RuntimeError, match=message):
        rpc.rpc_sync(1, echo, ([{"deep": cuda_tensor()}],))
    with pytest.raises(RuntimeError, match=message):
        rpc.rpc_sync(1, cuda_tensor)


@rpc.functions.async_execution
def answer_with_a_torch_future(failing):
    future = torch.futures.Future()
    rpc.rpc_async(2, fail if failing else my_name).add_done_callback(future.set_result)
    return future.then(lambda outer: outer.wait().wait())


@pytest.mark.slow
@in_world()
def test_torch_futures():
    assert rpc.rpc_sync(1, answer_with_a_torch_future, (False,)) == "worker2"
    with pytest.raises(RuntimeError, match="it went wrong"):
        rpc.rpc_sync(1, answer_with_a_torch_future, (True,))
    theirs = torch.futures.Future()
    with pytest.raises(RuntimeError, match="Can not pickle"):
        rpc.rpc_sync(1, echo, (theirs,))
    theirs.set_result(1)
    assert rpc.wait_all([theirs, rpc.rpc_async(1, my_name)]) == [1, "worker1"]


class Probing(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        for use in (
            lambda: rpc.rpc_sync(1, my_name),
            kept["rref"].to_here,
            kept["future"].wait,
            rpc.shutdown,
        ):
            with pytest.raises(RuntimeError, match="after fork"):
                use()
        kept["received"].add_(1)
        return kept["local"].local_value() + index


@pytest.mark.slow
@in_world()
def test_a_forked_data_loader_does_not_disturb_its_parent():
    kept.update(
        rref=rpc.remote(1, echo, (5,)), local=rpc.RRef(10), received=rpc.rpc_sync(1, torch.zeros, (10**5,))
    )
    kept["future"] = rpc.rpc_async(2, wait_at_gate, ("loader", "answered"))
    for _ in range(2):
        loader = torch.utils.data.DataLoader(Probing(), num_workers=2, multiprocessing_context="fork")
        assert [(batch.item(), rpc.rpc_sync(1, my_name)) for batch in loader] == [
            (n, "worker1") for n in range(10, 14)
        ]
    rpc.rpc_sync(2, open_gate, ("loader",))
    assert (kept["future"].wait(), kept["rref"].to_here(), kept["received"].sum()) == ("answered", 5, 0)
