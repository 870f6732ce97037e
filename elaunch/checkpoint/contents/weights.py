"""Picks the model out of all that a checkpoint holds, and gives its tensors the names that a plain model has."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from elaunch.checkpoint.contents import inert
from elaunch.checkpoint.contents.tensors import Tensor
from elaunch.checkpoint.records import CheckpointError

_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "app.model", "module", "net")
_OTHER_STATE = re.compile(r"optim|schedul|scaler|rng|random|elaunch", re.IGNORECASE)
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_STEPS_RECORD = "elaunch.training"
_EXTRA_STATE = "_extra_state"
_SUFFIX = re.compile(r"(-\d+-of-\d+)?/?(\.\w+)+$")
_MODEL_FILE = re.compile(r"(pytorch_|adapter_)?model(_fsdp\w*)?")
_PIPELINE_STAGE = re.compile(r"@\d+$")
_MAX_SHOWN_KEYS = 8


class Weights(NamedTuple):
    tensors: dict[str, Tensor]
    left_out: list[str]  # the names of the model's other values, which safetensors cannot hold


def weights_in(sources: dict[str, Any], key: str | None, are_ranks: bool) -> Weights:
    """Return the model's tensors from the ranks' objects, the lowest rank's first, or from files by their names.

    `key` names the model in the state. Without it, the state must show which part that is.
    """
    trees: dict[str, Any] = {
        name: {"array": each} if isinstance(each, Tensor) else each for name, each in sources.items()
    }
    trees = {name: tree for name, tree in trees.items() if isinstance(tree, dict)}
    kinds = next((tree[_STEPS_RECORD]["kinds"] for tree in trees.values() if _STEPS_RECORD in tree), None)
    # What steps() was given as a module has plain names already.
    modules = [".".join(map(str, path)) for path, kind in (kinds or {}).items() if kind == "Module"]
    for name, tree in trees.items():
        if (
            kinds is None
            and _is_state_dict(tree)
            and not (key is not None and (are_ranks or len(trees) == 1))
        ):
            stem = _SUFFIX.sub("", name)
            is_only = len(trees) == 1 and not _OTHER_STATE.search(stem)
            trees[name] = {"model" if are_ranks or is_only or _MODEL_FILE.fullmatch(stem) else stem: tree}
    leaves: dict[str, Any] = {}
    for name, value in (leaf for tree in trees.values() for leaf in _leaves(tree, "")):
        if not isinstance(known := leaves.get(name), Tensor):
            leaves[name] = value if known is None or isinstance(value, Tensor) else known
        elif isinstance(value, Tensor) and (value.shape != known.shape or not (are_ranks or kinds)):
            leaves[name] = _Conflict(*known)
    key = _model_key(leaves, modules) if key is None else key
    prefix = f"{key}." * bool(key)
    found = {name.removeprefix(prefix): each for name, each in leaves.items() if name.startswith(prefix)}
    for name, each in found.items():
        if isinstance(each, _Conflict) or _PIPELINE_STAGE.search(name) or isinstance(each, inert.Inert):
            what = "is no plain tensor" if isinstance(each, inert.Inert) else "was saved in several forms"
            raise CheckpointError(
                f"{prefix}{name} {what}. Load the checkpoint in your script, and save it there."
            )
    if not (tensors := {name: each for name, each in found.items() if isinstance(each, Tensor)}):
        raise CheckpointError(f"it has no tensors under {key!r}. {_suggest(leaves)}")
    left_out = [prefix + name for name in found if name not in tensors]
    return Weights(tensors if key in modules else _without_wrappers(tensors), left_out)


class _Conflict(Tensor):
    """Stands for a name that several ranks or files have used for different tensors."""


def _is_state_dict(tree: dict[Any, Any]) -> bool:
    """Return whether the tree has tensors, and all of them at its top."""
    tensors = [name for name, each in _leaves(tree, "") if isinstance(each, Tensor)]
    return 0 < len(tensors) == sum(isinstance(each, Tensor) for each in tree.values())


def _leaves(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if str(key).rpartition(".")[2] == _EXTRA_STATE:  # A module takes it back only as a whole.
            yield f"{prefix}{key}", value if isinstance(value, Tensor) else None
        elif not isinstance(value, dict):
            yield f"{prefix}{key}", value
        elif key != _STEPS_RECORD:
            yield from _leaves(value, f"{prefix}{key}.")


def _model_key(leaves: dict[str, Any], modules: list[str]) -> str:
    if modules:
        keys = ["model"] if "model" in modules else modules
    else:
        keys = [key for key in _USUAL_KEYS if any(name.startswith(f"{key}.") for name in leaves)][:1]
    if len(keys := keys or _keys_with_tensors(leaves)) == 1:
        return keys[0]
    raise CheckpointError(f"it does not show which part is the model. {_suggest(leaves)}")


def _keys_with_tensors(leaves: dict[str, Any]) -> list[str]:
    keys = dict.fromkeys(name.partition(".")[0] for name, each in leaves.items() if isinstance(each, Tensor))
    return [key for key in keys if not _OTHER_STATE.search(key)]


def _suggest(leaves: dict[str, Any]) -> str:
    keys = _keys_with_tensors(leaves)
    if not keys:
        return "It holds no model in a format that elaunch can read without running it."
    return f"Give --key with one of {', '.join(keys[:_MAX_SHOWN_KEYS])}, or --key '' for all tensors."


def _without_wrappers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Take off what `torch.compile`, FSDP and activation checkpointing put anywhere, and DDP before every name."""
    names = [[word for word in name.split(".") if word not in _WRAPPERS] for name in tensors]
    while all(words[0] == "module" and len(words) > 1 for words in names):
        names = [words[1:] for words in names]
    return dict(zip(map(".".join, names), tensors.values(), strict=True))
