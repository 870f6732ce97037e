"""Saves and restores each kind of object that has state of its own: models, optimizers, loaders and the rest."""

import functools
import itertools
from typing import Any

from elaunch.arrays import is_tensor
from elaunch.training import ddp, own_generators
from elaunch.training.sampler import ElasticSampler
from elaunch.training.trees import Path, is_a


class Misfit(Exception):
    """The saved state does not fit the script's object. The message says how they differ."""


class Part:
    """Saves any object with `state_dict` and `load_state_dict`. Subclasses add what a kind needs beyond those."""

    # The settings in its state are hyper-parameters, so a change in the script takes effect.
    is_tunable = False
    # Loading copies each tensor to its device, so none needs to be moved there first.
    moves_tensors = False

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def kind(self) -> str:
        """Return a name that must be the same in the run that saves and the run that loads."""
        return type(self.value).__name__

    def state(self) -> Any:
        return self.value.state_dict()

    def extras(self) -> dict[str, Any]:
        """Return what an exact resume needs and `state` lacks."""
        return {}

    def members(self) -> dict[Any, Any]:
        """Return the object and what it keeps through a load, by names that are the same in each run."""
        return {None: self.value}

    def settings_in(self, state: Any) -> Any:
        """Return the part of the state in which the script's settings are."""
        return state

    def check(self, state: Any, extras: dict[str, Any]) -> None:
        """Raise `Misfit` if loading would go wrong."""

    def load(self, state: Any, extras: dict[str, Any]) -> None:
        self.value.load_state_dict(state)

    def load_resized(self, state: Any, extras: dict[str, Any]) -> None:
        """Load what rank 0 saved at another world size."""
        self.load(state, extras)

    def check_resizable(self, name: str, differing: list[Path]) -> bool:
        """Raise `Misfit` if the part cannot change size. Return whether ranks lose values of their own.

        `differing` has the paths in its state at which the saved ranks differed.
        """
        return bool(differing)


class Tunable(Part):
    is_tunable = True


class Scaler(Tunable):
    kind = "GradScaler"

    def load(self, state: Any, extras: dict[str, Any]) -> None:
        if state:  # A disabled scaler saves nothing, and the script may have enabled it since.
            super().load(state, extras)


class Model(Part):
    """Names are saved without the prefixes of DDP and `torch.compile`, so that they load with or without those."""

    kind = "Module"
    moves_tensors = True

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._plain_name = functools.cache(functools.partial(_without_wrappers, value))
        self.outermost = ddp.outermost(value)
        self._first_switches = {key: getattr(owner, key[1]) for key, owner in self._switches().items()}

    def state(self) -> Any:
        return {self._plain_name(name): each for name, each in self.value.state_dict().items()}

    def extras(self) -> dict[str, Any]:
        switches = {key: getattr(owner, key[1]) for key, owner in self._switches().items()}
        return {
            # A loop may add up gradients over several of its steps.
            "gradients": {
                name: each.grad for name, each in self.parameters().items() if each.grad is not None
            },
            "switches": {key: on for key, on in switches.items() if on != self._first_switches.get(key)},
            "ddp": ddp.capture(self.outermost),
        }

    def members(self) -> dict[Any, Any]:
        inside = (*self.value.named_modules(), *self.value.named_parameters(), *self.value.named_buffers())
        # A module follows its wrappers, and so takes the plain name that they share.
        return {None: self.value, ("outermost",): self.outermost} | {
            self._plain_name(name): each for name, each in inside
        }

    def check(self, state: Any, extras: dict[str, Any]) -> None:
        names = self.state().keys()
        for lacking, problem in (
            (names - state.keys(), "the checkpoint"),
            (state.keys() - names, "the script"),
        ):
            if lacking:
                more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
                raise Misfit(f"{problem} lacks {min(lacking)}{more}")
        for name, parameter in self.parameters().items():
            if name in state and _shape(parameter) is not None and state[name].shape != parameter.shape:
                raise Misfit(
                    f"{name} has the shape {tuple(parameter.shape)}, and was saved as {tuple(state[name].shape)}"
                )

    def load(self, state: Any, extras: dict[str, Any]) -> None:
        wrapped = self.value.state_dict()  # It carries the modules' versions, which loading looks at.
        wrapped.update({name: state[self._plain_name(name)] for name in wrapped})
        self.value.load_state_dict(wrapped)
        for key, owner in self._switches().items():
            if key in extras["switches"]:
                setattr(owner, key[1], extras["switches"][key])
        for name, parameter in self.parameters().items():
            gradient = extras["gradients"].get(name)
            parameter.grad = None if gradient is None else gradient.to(parameter.device, parameter.dtype)

    def check_resizable(self, name: str, differing: list[Path]) -> bool:
        """Buffers do not count, since DDP gives every rank those of rank 0 anyway."""
        buffers = {self._plain_name(each) for each, _ in self.value.named_buffers(remove_duplicate=False)}
        names = {path[0] for path in differing} - buffers
        if names & self.parameters().keys():
            raise _own_on_each_rank(name)
        return bool(names)

    def parameters(self) -> dict[str, Any]:
        return {self._plain_name(name): each for name, each in self.value.named_parameters()}

    def _switches(self) -> dict[tuple[str, str], Any]:
        """Return the owners of the flags that `train()`, `eval()` and freezing set, by their name and the flag's."""
        modules = {(self._plain_name(name), "training"): each for name, each in self.value.named_modules()}
        return modules | {(name, "requires_grad"): each for name, each in self.parameters().items()}


def _shape(parameter: Any) -> tuple[int, ...] | None:
    """Return the parameter's shape, or None for a lazy layer's that has not been used or loaded."""
    return None if is_a(parameter, "torch.nn", "UninitializedParameter") else tuple(parameter.shape)


def _without_wrappers(module: Any, name: str) -> str:
    words = []
    for word in name.split("."):
        is_parallel = any(
            is_a(module, "torch.nn.parallel", each) for each in ("DistributedDataParallel", "DataParallel")
        )
        if word != "_orig_mod" and not (word == "module" and is_parallel):
            words.append(word)
        children = getattr(module, "_modules", {})  # A scripted module's is no dict.
        module = children[word] if word in children else None  # noqa: SIM401
    return ".".join(words)


class Optimizer(Tunable):
    moves_tensors = True

    def extras(self) -> dict[str, Any]:
        return {"shapes": [[_shape(each) for each in group["params"]] for group in self.value.param_groups]}

    def members(self) -> dict[Any, Any]:
        return super().members() | dict(enumerate(self.parameters()))

    def settings_in(self, state: Any) -> Any:
        groups = state.get("param_groups", [])
        return {"param_groups": [{key: each[key] for key in each.keys() - {"params"}} for each in groups]}

    def check(self, state: Any, extras: dict[str, Any]) -> None:
        then, now = extras["shapes"], self.extras()["shapes"]
        shapes = zip(itertools.chain(*then), itertools.chain(*now), strict=True)
        if list(map(len, then)) != list(map(len, now)) or any(new not in (old, None) for old, new in shapes):
            raise Misfit("it was saved with other parameters, or with them in other groups")

    def load(self, state: Any, extras: dict[str, Any]) -> None:
        before = [dict(group) for group in self.value.param_groups]
        super().load(state, extras)
        for group, own in zip(self.value.param_groups, before, strict=True):
            for key, value in own.items():
                if key not in group:  # The script has gained it since.
                    group[key] = value
                elif is_tensor(value) and not value.ndim:  # A rate that is a tensor must stay on its device.
                    group[key] = value.fill_(float(group[key]))

    def check_resizable(self, name: str, differing: list[Path]) -> bool:
        if differing:
            raise _own_on_each_rank(name)
        return False

    def parameters(self) -> list[Any]:
        return [each for group in self.value.param_groups for each in group["params"]]


class Sampler(Tunable):
    """Saves an `ElasticSampler`'s settings, so that a change of them is noticed. It has no position."""

    kind = "ElasticSampler"

    def __init__(self, value: Any) -> None:
        super().__init__(getattr(value, "batch_sampler", value))

    def state(self) -> Any:
        return {name: getattr(self.value, name) for name in ("size", "batch_size", "seed")}

    def load(self, state: Any, extras: dict[str, Any]) -> None:
        if self.value._is_in_use and state != self.state():
            raise Misfit(
                "the job goes on with another batch size, seed or number of samples than the script has given, and "
                "the script has already taken batches or weights. Take them after the call of steps()"
            )
        vars(self.value).update(state)

    def check_resizable(self, name: str, differing: list[Path]) -> bool:
        return False


class Loader(Part):
    """Saves a `StatefulDataLoader` of torchdata."""

    def extras(self) -> dict[str, Any]:
        return {"epochs": {name: each.epoch for name, each in self._epoch_counters().items()}}

    def settings_in(self, state: Any) -> Any:
        return {}

    def load(self, state: Any, extras: dict[str, Any]) -> None:
        loader = self.value
        for name, each in self._epoch_counters().items():
            each.set_epoch(extras["epochs"].get(name, each.epoch))
        in_use = None if loader._initial_iter_for_state_dict else loader._iterator
        loader.load_state_dict(state)
        # This makes the iterator now. Inside the loop, doing so would draw from the restored generator.
        loader.state_dict()
        if in_use is not None:  # The script has called iter() already, and would read from the beginning.
            restored = iter(loader)
            in_use.__dict__, restored.__dict__ = restored.__dict__, in_use.__dict__
            loader._iterator = in_use

    def load_resized(self, state: Any, extras: dict[str, Any]) -> None:
        """Load nothing, since the loader's `ElasticSampler` knows where to go on."""

    def check_resizable(self, name: str, differing: list[Path]) -> bool:
        if not isinstance(self.value.batch_sampler, ElasticSampler):
            raise Misfit(
                f"the position of {name} holds for that size only. Run at that size, or give the loader an "
                "ElasticSampler as its batch_sampler"
            )
        return False

    def batches_taken(self) -> int:
        return int(self.value._iterator._num_yielded)

    def _epoch_counters(self) -> dict[str, Any]:
        """Return the samplers and the data set whose `set_epoch` chooses the order, which torchdata does not save."""
        loader = self.value
        found = {name: getattr(loader, name) for name in ("dataset", "sampler", "batch_sampler")}
        found["batch_sampler.sampler"] = getattr(loader.batch_sampler, "sampler", None)
        return {
            name: each
            for name, each in found.items()
            if hasattr(each, "set_epoch") and hasattr(each, "epoch")
        }


class Generator(Part):
    """Saves a random generator of the script's own, from Python, numpy or torch."""

    def state(self) -> Any:
        return own_generators.state_of(self.value)

    def settings_in(self, state: Any) -> Any:
        return {}

    def load(self, state: Any, extras: dict[str, Any]) -> None:
        own_generators.set_state(self.value, state)

    def check_resizable(self, name: str, differing: list[Path]) -> bool:
        return False


def saves_itself(value: Any) -> bool:
    """Return whether a `Part` saves this value. Any other is plain data."""
    return _kind_of(value) is not None


def part_for(value: Any) -> Part:
    return (_kind_of(value) or Part)(value)


def _kind_of(value: Any) -> type[Part] | None:
    if type(value) in (int, float, str, bool, dict, list, tuple) or isinstance(value, type):
        return None
    for module, name, kind in _KINDS:
        if is_a(value, module, name):
            return kind
    # A dict with attribute access would make up any name, so its class is asked.
    owner = type(value) if isinstance(value, dict) else value
    if all(hasattr(owner, name) for name in ("state_dict", "load_state_dict")):
        return Part
    if is_a(value, "torch.utils.data", "DataLoader") and isinstance(value.batch_sampler, ElasticSampler):
        return Sampler
    return None


_KINDS: list[tuple[str, str, type[Part]]] = [
    ("torch.nn", "Module", Model),
    ("torch.optim", "Optimizer", Optimizer),
    ("torch.optim.lr_scheduler", "LRScheduler", Tunable),
    ("torch.amp", "GradScaler", Scaler),
    ("torchdata.stateful_dataloader", "StatefulDataLoader", Loader),
    ("elaunch.training.sampler", "ElasticSampler", Sampler),
    ("random", "Random", Generator),
    ("numpy.random", "Generator", Generator),
    ("numpy.random", "RandomState", Generator),
    ("torch", "Generator", Generator),
]


def _own_on_each_rank(name: str) -> Misfit:
    return Misfit(
        f"each rank had its own {name}, and only DTensors can be split anew. Run at that size, or shard with FSDP2"
    )
