"""Writes the model in a stored checkpoint to one safetensors file, a tensor at a time. It runs no pickle."""

import math
import os
import tempfile
import zipfile
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from elaunch.checkpoint.archive import Archive
from elaunch.checkpoint.backend import StoredCopy
from elaunch.checkpoint.contents import stream, tensors, weights
from elaunch.checkpoint.ranges import open_ranges
from elaunch.checkpoint.records import (
    FILES,
    Blob,
    CheckpointError,
    CheckpointId,
    Damaged,
    Unavailable,
    arrays_name,
    pickle_name,
)
from elaunch.checkpoint.repository import Repository
from elaunch.folders import is_url


class Exported(NamedTuple):
    tensors: int
    bytes: int
    left_out: list[str]


def export(archive: Archive, checkpoint: CheckpointId, path: str, key: str | None) -> Exported:
    """Verify the checkpoint and write the file, which must be new. It appears only once it is complete.

    Tied weights are written under each of their names, since `load_state_dict` wants them all.
    """
    if is_url(path):
        raise CheckpointError("the export goes to a local file. Name one, and upload it afterwards.")
    path = os.path.abspath(os.path.expanduser(path))
    if os.path.lexists(path):
        raise CheckpointError(f"{path} exists. Name a new file, or remove that one.")
    try:
        with tempfile.TemporaryDirectory(prefix=".elaunch-export-", dir=os.path.dirname(path)) as folder:
            model = _model_in(archive, checkpoint, key)
            with open(unfinished := os.path.join(folder, "model"), "wb") as file:
                size = _write(model.tensors, file)
            os.rename(unfinished, path)
    except OSError as error:
        raise CheckpointError(f"cannot write {path} ({error.strerror}). Name another file.") from None
    except Damaged as error:
        raise CheckpointError(f"step {checkpoint.step} is damaged ({error}). Export another step.") from None
    except Unavailable:
        raise
    except CheckpointError as error:
        raise CheckpointError(f"cannot export step {checkpoint.step}: {error}") from None
    except (*stream.MALFORMED, zipfile.BadZipFile) as error:
        raise CheckpointError(
            f"cannot export step {checkpoint.step}: its format is not understood ({error}). "
            "Load the checkpoint in your script, and save it there."
        ) from None
    return Exported(len(model.tensors), size, model.left_out)


def _model_in(archive: Archive, checkpoint: CheckpointId, key: str | None) -> weights.Weights:
    shares: dict[int, tuple[tensors.Open, tensors.Open]] = {}
    files: dict[str, tensors.Open] = {}
    for rank in range(checkpoint.world_size):
        if not (info := archive.call(Repository.verify, checkpoint, rank)).has_data:
            continue
        copy = StoredCopy(archive.place, checkpoint, rank)
        blobs = {blob.name: _opener(copy, blob) for blob in copy.share.blobs if blob.kind != "folder"}
        if info.content == "object":
            shares[rank] = blobs[pickle_name(rank)], blobs[arrays_name(rank)]
        else:
            files = {name.removeprefix(FILES): each for name, each in blobs.items()} | files
    objects = {str(rank): tensors.of_object(rank, shares) for rank in shares}
    return weights.weights_in(objects or dict(tensors.of_files(files)), key, are_ranks=bool(objects))


def _opener(copy: StoredCopy, blob: Blob) -> tensors.Open:
    return partial(open_ranges, blob.size, partial(copy.read_into, blob))


def _write(model: dict[str, tensors.Tensor], file: IO[bytes]) -> int:
    # safetensors allows no gaps, so wide items come first to keep all aligned.
    ordered = sorted(model.items(), key=lambda each: -each[1].type.size)
    described = ((name, t.type.name, t.shape, math.prod(t.shape) * t.type.size) for name, t in ordered)
    file.write(stream.header_for(described))
    for _, tensor in ordered:
        file.write(np.ascontiguousarray(tensor.read()).reshape(-1).data)
    file.flush()
    os.fsync(file.fileno())
    return file.tell()
