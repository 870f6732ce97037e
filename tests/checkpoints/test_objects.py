"""What goes into `save` comes out of `load`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import load_file

from elaunch import checkpoint
from elaunch.checkpoint import loading, objects


def through_a_buffer(state):
    """As under elaunch. Outside it, the pieces are streamed instead."""
    payload = objects.Encoded(state).payload(0)
    buffer = memoryview(bytearray(payload.share.size))
    for piece, offset in payload.pieces():
        piece.copy_to(buffer[offset : offset + piece.size])
    stored, pickled = (buffer[offset : offset + blob.size] for blob, offset in payload.share.layout())
    assert [b"".join(payload.chunks(blob)) for blob in payload.share.blobs] == [stored, pickled]

    def read(_, targets):
        offset = 0
        for target in targets():
            target[:] = stored[offset : (offset := offset + len(target))]

    return loading.load(0, lambda _: bytearray(pickled), read)


@given(st.data(), arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_any_array_with_any_view_of_it(data, base):
    views = [base, base.T, np.asarray(base[data.draw(arrays.basic_indices(base.shape))])]
    state = data.draw(st.lists(st.sampled_from(views), min_size=1, max_size=3))
    for loaded, saved in zip(through_a_buffer(state), state, strict=True):
        assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (saved.dtype, saved.shape, saved.tobytes())


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_tensors_of_every_kind():
    dense = torch.randn(2, 3, 4, 5)
    state = {
        "types": [dense.to(kind) for kind in (torch.bfloat16, torch.float16, torch.bool, torch.complex64)],
        "shapes": [torch.tensor(3), torch.empty(0, 2), torch.ones(1).expand(3, 4), dense.clone()[:, ::2]],
        "channels last": dense.to(memory_format=torch.channels_last),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "sparse": [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
        "parameter": torch.nn.Parameter(dense.clone()),
        "random": torch.get_rng_state(),
    }
    loaded = through_a_buffer(state)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    assert loaded["channels last"].stride() == state["channels last"].stride()
    assert isinstance(loaded["parameter"], torch.nn.Parameter) and loaded["parameter"].requires_grad


def test_tied_weights_are_saved_once_stay_tied_and_open_with_safetensors(stored):
    model = torch.nn.Sequential(torch.nn.Embedding(100, 64), torch.nn.Linear(64, 100)).bfloat16()
    model[1].weight = model[0].weight
    checkpoint.save(7, {"model": model.state_dict()})
    loaded = checkpoint.latest().load()["model"]
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr() != model[0].weight.data_ptr()
    opened = load_file(next(stored.glob("step-*/rank-0.safetensors")))
    torch.testing.assert_close(opened, {"model.0.weight": model[0].weight, "model.1.bias": model[1].bias})


def test_bad_calls_say_what_to_do_and_lose_nothing(stored):
    checkpoint.save(np.int64(1), "good")
    for step, state, words in [
        ({"model": 1}, 2, r"the step is a dict.*save\(step, state\)"),
        (-1, None, "the step is -1"),
        (2, lambda: 0, "cannot be pickled"),
    ]:
        with pytest.raises(checkpoint.CheckpointError, match=words):
            checkpoint.save(step, state)
    saved = checkpoint.latest()
    assert (saved.step, saved.load()) == (1, "good")
    with pytest.raises(checkpoint.CheckpointError, match="has ranks 0 to 0"):
        saved.load(rank=1)
    checkpoint.save(2, "better")
    with pytest.raises(checkpoint.CheckpointError, match="has saved again"):
        saved.load()
