"""Saves DTensors, such as FSDP2's, through torch's distributed checkpoint, which splits them anew at any size."""

from collections.abc import Callable
from typing import Any

from elaunch.arrays import is_tensor
from elaunch.training import trees
from elaunch.training.trees import Path

# It returns the script's tensor that a saved one is to be split like, or None.
Model = Callable[[Path], Any]


def is_sharded(value: Any) -> bool:
    return trees.is_a(value, "torch.distributed.tensor", "DTensor")


def describe(path: Path, tensor: Any) -> dict[str, Any]:
    """Return what `load` needs to make room for the tensor."""
    # The stages of a pipeline may use one name for different tensors.
    first_rank = int(tensor.device_mesh.mesh.min())
    return {
        "key": trees.name_of(path) + (f"@{first_rank}" if first_rank else ""),
        "shape": tuple(tensor.shape),
        "dtype": tensor.dtype,
        "placements": tensor.placements,
    }


def save(url: str, name: str, tensors: dict[str, Any], rest: Any) -> None:
    """Write the tensors, together with all other ranks, and the rest of this rank's state to the file `name`."""
    import fsspec
    import torch
    import torch.distributed.checkpoint as dcp

    dcp.save(tensors, checkpoint_id=url)
    with fsspec.open(f"{url}/{name}", "wb") as file:
        torch.save(rest, file)


def load_rest(url: str, name: str) -> Any:
    """Return what `save` wrote to the file `name`, or None if there is no such file."""
    import fsspec
    import torch

    try:
        with fsspec.open(f"{url}/{name}", "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=False)
    except FileNotFoundError:
        return None


def load(url: str, described: dict[Path, dict[str, Any]], model_of: Model) -> dict[Path, Any]:
    """Read this rank's pieces. A tensor that the script no longer shards is read whole."""
    import torch
    import torch.distributed.checkpoint as dcp
    import torch.distributed.tensor as dtensor

    tensors = {}
    for path, each in described.items():
        if (model := model_of(path)) is None:
            tensors[path] = torch.empty(each["shape"], dtype=each["dtype"])
        else:
            placements = model.placements if model.shape == each["shape"] else each["placements"]
            tensors[path] = dtensor.empty(
                each["shape"], dtype=each["dtype"], device_mesh=model.device_mesh, placements=placements
            )
    dcp.load(
        {described[path]["key"]: each for path, each in tensors.items()}, checkpoint_id=url, no_dist=True
    )
    return tensors


def split_whole_tensors(tree: Any, model_of: Model) -> Any:
    """Split the tensors that were saved whole and that the script now shards."""
    changes = {}
    for path, value in trees.walk(tree):
        model = model_of(path) if is_tensor(value) and not is_sharded(value) else None
        if model is not None and model.shape == value.shape:
            from torch.distributed.tensor import distribute_tensor

            changes[path] = distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)
    return trees.replaced(tree, changes)
