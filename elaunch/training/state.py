"""Saves and restores all that a script has given to `steps()`, with its rank's generators."""

import contextlib
import functools
import io
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from elaunch.arrays import is_plain_tensor, is_tensor
from elaunch.checkpoint import CheckpointError, Saved
from elaunch.checkpoint.loading import Stored
from elaunch.training import (
    ddp,
    generators,
    id_keys,
    links,
    loaders,
    own_generators,
    reach,
    settings,
    sharded,
    shares,
    trees,
)
from elaunch.training.attributes import Attributes
from elaunch.training.devices import Devices, choose_rooms
from elaunch.training.in_place import PlainData
from elaunch.training.parts import Generator, Loader, Misfit, Model, Optimizer, Part, part_for, saves_itself
from elaunch.training.ranks import Ranks
from elaunch.training.saver import Saver, stable_tensors
from elaunch.training.shares import RECORD
from elaunch.training.trees import Path
from elaunch.worker import section

# A resume may take far longer than a step, so --hang-timeout does not apply to it. A dead file system is still noticed.
# No rank may wait for another in this section, or one that hangs in its set-up would go unnoticed.
_resuming = functools.partial(section, "loading the checkpoint", timeout=3600)


class TrainingState:
    """Making one checks that the state can be saved. `restore` may follow, and `begin` comes before the first step."""

    def __init__(self, ranks: Ranks, total: int, named: dict[str, Any]) -> None:
        self._ranks, self.total, self._asked_total = ranks, total, total
        self._dropped = {name for name, value in named.items() if value is None}
        self._named = {name: value for name, value in named.items() if value is not None}
        self._parts: dict[Path, Part] = {}
        self._settings: settings.Settings = {}
        self._others: settings.Settings = {}
        self._sharded: dict[Path, Any] = {}
        self._own_devices: set[str] = set()
        plain: dict[Path, Any] = {}
        for name, value in self._named.items():
            with _saving(name):
                plain |= self._inspect(name, value)
        self._plain, self._devices = PlainData(plain), Devices(self._own_devices)
        self.saver = Saver(ranks)
        self.has_torch_model = any(isinstance(part, Model | Optimizer) for part in self._parts.values())
        self._first_groups = {
            path: len(part.value.param_groups)
            for path, part in self._parts.items()
            if isinstance(part, Optimizer)
        }
        self._batches_taken = self._count_batches()
        self._restored: tuple[int, dict[str, Any], bool] | None = None
        self._has_saved = False
        self._roots = _Roots(self._named)
        self._own_generators = own_generators.OwnGenerators(self._roots, ranks.say)

    def _inspect(self, name: str, value: Any) -> dict[Path, Any]:
        """Note the parts and the settings in one value, and return the plain data in it."""
        if not (saves_itself(value) or isinstance(value, dict | list) or trees.is_array(value)):
            raise CheckpointError(_cannot_restore(name, value))
        found = dict(trees.walk(value, (name,), saves_itself))
        for *parent, key in found:
            if type(key) not in (str, int) and pickle.loads(pickle.dumps(key)) not in {key}:
                raise CheckpointError(
                    f"{trees.name_of(tuple(parent))} has a {type(key).__name__} as a key, which a restart cannot "
                    "recognize. Use names as keys."
                )
        parts = {path: part_for(each) for path, each in found.items() if saves_itself(each)}
        states = {path: part.state() for path, part in parts.items()}
        tree = trees.replaced({name: value}, states)
        links.DryPickler(io.BytesIO()).dump(tree)
        in_settings = {path: part.settings_in(states[path]) for path, part in parts.items()}
        self._settings |= settings.collect(trees.replaced({name: value}, in_settings))
        untuned: dict[Path, Any] = {
            path: {} if part.is_tunable else in_settings[path] for path, part in parts.items()
        }
        self._others |= settings.collect_others(trees.replaced({name: value}, untuned))
        self._parts |= parts
        # These say how to split what is loaded at or below their paths.
        models = dict(trees.walk(tree))
        self._own_devices |= {str(each.device) for each in models.values() if is_tensor(each)}
        for path, part in parts.items():
            if isinstance(part, Optimizer):
                models |= {(*path, "state", number): each for number, each in enumerate(part.parameters())}
            elif isinstance(part, Model):
                models |= {
                    (RECORD, "extras", path, "gradients", key): p for key, p in part.parameters().items()
                }
        self._sharded |= {path: each for path, each in models.items() if sharded.is_sharded(each)}
        return {path: each for path, each in found.items() if path not in parts}

    def save(self, step: int, must_count: bool) -> None:
        found = dict(trees.walk(self._named, (), saves_itself))
        # The loop may have replaced a part's object.
        parts = {
            path: part if part.value is found[path] else part_for(found[path])
            for path, part in self._parts.items()
            if saves_itself(found.get(path))
        }
        plain = self._plain.record(found)
        linked = self._pack_linked(found, parts, plain["is_first_object"])
        # A sum of losses would come back as a leaf that requires a gradient, which `+=` refuses.
        detached = {path: each.detach() for path, each in found.items() if is_tensor(each) and each.grad_fn}
        states = {path: part.state() for path, part in parts.items()}
        share = trees.replaced(dict(self._named), states | linked | detached)
        self_moving = {path for path, part in parts.items() if part.moves_tensors}
        others = trees.walk(trees.replaced(share, dict.fromkeys(self_moving)))
        tensors = {path: each for path, each in others if is_tensor(each)}
        devices = {path: str(each.device) for path, each in tensors.items() if not each.is_cpu}
        may_be_sharded = (
            self._sharded or parts != self._parts or any(map(sharded.is_sharded, tensors.values()))
        )
        self._own_generators.look(leaving=[part.value for part in parts.values()])
        if not self._has_saved:
            # A library's `load_state_dict` may match such keys by their order.
            theirs = [path for path, part in parts.items() if not reach.scripts_classes(type(part.value))]
            id_keys.refuse(trees.replaced(dict(self._named), states | dict.fromkeys(theirs)), self._live_ids)
            self._has_saved = True
            for text in loaders.unsaved_positions(self._stateful_loaders(), self._variables(), self._search):
                self._ranks.say(text)
        share[RECORD] = {
            "kinds": {path: part.kind for path, part in parts.items()},
            "extras": {path: part.extras() for path, part in parts.items()},
            "plain": plain,
            "devices": devices,
            "settings": self._settings,
            "other_settings": self._others,
            "total": (self._asked_total, self.total),
            "run": _this_run(),
            "linked": list(linked),
            "added_groups": self._added_groups(parts),
            "generators": generators.capture(),
            "own_generators": self._own_generators.capture(),
            "attributes": self._attributes.capture(),
        }
        models, optimizers = (
            [e.value for e in parts.values() if isinstance(e, kind)] for kind in (Model, Optimizer)
        )
        stable = None if must_count else stable_tensors(models, optimizers)
        with section("saving the checkpoint"):  # The next step gets the whole of --hang-timeout.
            shares.write(self.saver, self._ranks, step, share, stable, bool(may_be_sharded))

    def _added_groups(self, parts: dict[Path, Part]) -> dict[Path, dict[int, list[Any]]]:
        """Name the parameters of each group that the loop has added to an optimizer, as when it thaws a layer."""
        added = {
            path: dict(list(enumerate(parts[path].value.param_groups))[count:])
            for path, count in self._first_groups.items()
            if isinstance(parts.get(path), Optimizer) and len(parts[path].value.param_groups) > count
        }
        keys = {id(each): key for key, each in self._model_members().items()} if added else {}
        return {
            path: {
                number: [keys.get(id(each)) for each in group["params"]] for number, group in groups.items()
            }
            for path, groups in added.items()
        }

    def _add_groups(self, step: int, added: dict[Path, dict[int, list[Any]]]) -> None:
        for path in added.keys() & self._first_groups.keys():
            optimizer, live = self._parts[path].value, self._model_members()
            for number, keys in added[path].items():
                if number == len(optimizer.param_groups) and all(key in live for key in keys):
                    with _loading(step, trees.name_of(path)):
                        optimizer.add_param_group({"params": [live[key] for key in keys]})

    def _live_ids(self) -> list[int]:
        reached = (each for _, each in reach.walk(self._named | self._variables(), lambda _: True))
        return [*map(id, reached), *map(id, self._model_members().values())]

    def _model_members(self) -> dict[Any, Any]:
        return links.targets(
            {path: part for path, part in self._parts.items() if isinstance(part, Model)}, {}
        )

    def _pack_linked(
        self, found: dict[Path, Any], parts: dict[Path, Part], is_first: dict[Path, bool]
    ) -> dict[Path, Any]:
        """Pickle those of the script's own objects that refer to other state."""
        objects = {
            path: each for path, each in found.items() if path not in parts and trees.has_attributes(each)
        }
        if not objects:
            return {}
        targets = links.targets(parts, {path: found[path] for path in is_first if is_first[path]})
        keys = links.keys_of(targets)
        return {path: data for path, each in objects.items() if (data := links.packed(each, keys))}

    def _unpack_linked(self, step: int, share: dict[str, Any]) -> Any:
        paths = [path for path in share[RECORD].get("linked", ()) if path[0] in self._named]
        if not paths:
            return share
        live, objects = links.targets(self._parts, dict(trees.walk(self._named, (), saves_itself))), {}
        for path in paths:
            with _loading(step, trees.name_of(path)):
                objects[path] = links.unpacked(trees.at(share, path), live)
        return trees.replaced(share, objects)

    def restore(self, saved: Saved) -> None:
        ranks = self._ranks
        is_resized = saved.world_size != ranks.world_size
        with _resuming():
            reader = shares.Reader(saved, self._choose_rooms)
            share = reader.read(0 if is_resized else ranks.rank, self._model_of)
        record = share[RECORD]
        self._add_groups(saved.step, record.get("added_groups", {}))
        self._check(saved.step, share)
        share = self._unpack_linked(saved.step, share)
        if is_resized:
            self._check_resize(saved, reader)
        changes = settings.Changes(record["settings"], self._settings, self._parts)
        # Within one run, nobody has typed a new command, so what differs was computed from the size.
        follows_size = is_resized and _this_run() is not None and record.get("run") == _this_run()
        if follows_size:
            changes.ignore()
        else:
            with _loading(saved.step, "the schedule"):
                share = changes.apply(share)
        self._others = changes.note_others(record.get("other_settings", {}), self._others, share)
        self._restore_total(record["total"], follows_size, is_resized)
        self._load(saved.step, share, is_resized)
        changes.tell(ranks.say)
        self._settings, self._batches_taken = changes.recorded, self._count_batches()
        # The rest of the record may be large, and these wait for the end of the script's set-up.
        late = {key: record.get(key, {}) for key in ("generators", "own_generators", "attributes")}
        self._restored = saved.step, late, is_resized

    def _choose_rooms(self, stored: list[Stored]) -> list[Any]:
        """Have weights loaded into the script's own, and the rest of a GPU's state straight onto it."""
        if self._sharded:  # What was saved whole is yet to be split.
            return [None] * len(stored)
        models = {trees.name_of(path): part for path, part in self._parts.items() if isinstance(part, Model)}
        live = {
            f"{name}.{key}": each
            for name, part in models.items()
            for key, each in part.state().items()
            if is_plain_tensor(each)
        }
        elsewhere = (*(f"{name}." for name in models), f"{RECORD}.attributes.", f"{RECORD}.own_generators.")
        return choose_rooms(stored, self._devices, live, lambda name: not name.startswith(elsewhere))

    def begin(self, variables: Callable[[], dict[str, Any]]) -> None:
        """Do what must come after all of the script's set-up. `variables` gives those that the loop can see."""
        for path, count in self._count_batches().items():
            if count != self._batches_taken[path]:
                raise CheckpointError(
                    f"{trees.name_of(path)} gave a batch before steps() gave a step, so a resume would lose a batch. "
                    "Take the step first, as in zip(steps(...), loader)."
                )
        self._variables, say, rank = variables, self._ranks.say, self._ranks.rank
        self._search = loaders.Search(variables().values())
        loaders.detach_persistent(found := self._search.loaders())
        for text in loaders.obstacles(found, self._stateful_loaders()):
            say(text)
        self._roots.follow(variables)
        self._own_generators.look(is_set_up=True)
        taken = [each for _, each in trees.walk(self._named, (), saves_itself)]
        self._attributes = Attributes(functools.partial(_models_in, self._named), taken, say)
        if self.has_torch_model:
            self.saver.reuse_buffers(self._own_devices)
        if self._restored is None:
            self._restore_buckets({})
            return
        (step, late, is_resized), self._restored = self._restored, None
        self._attributes.restore(late["attributes"], is_resized)
        self._own_generators.restore(late["own_generators"], (step, rank) if is_resized else None)
        if is_resized:
            generators.reseed(late["generators"], step, rank)
        else:
            generators.restore(late["generators"])

    def _stateful_loaders(self) -> list[Any]:
        return [part.value for part in self._parts.values() if isinstance(part, Loader)]

    def _check(self, step: int, share: dict[str, Any]) -> None:
        """Raise if the checkpoint does not fit, before anything is changed."""
        record = share[RECORD]
        for name in sorted(share.keys() - self._named.keys() - self._dropped - {RECORD}):
            raise _misfit(
                step, f"it has {name}, which steps() was not given", f"To drop it, give {name}=None"
            )
        for path, part in self._parts.items():
            name, kind = trees.name_of(path), record["kinds"].get(path)
            if kind is None and len(path) == 1:
                remedy = f"To add it as it is now, give it inside a new dict, as in added={{'{name}': ...}}"
                raise _misfit(step, f"it lacks {name}", remedy)
            if kind not in (None, part.kind):
                raise _misfit(step, f"{name} is of type {part.kind}, and was saved from a {kind}")
            if kind:
                with _loading(step, name):
                    part.check(trees.at(share, path), record["extras"][path])
        for path, kind in record["kinds"].items():
            if path not in self._parts and path[0] not in self._dropped:
                raise _misfit(step, f"{trees.name_of(path)} was a {kind}, and the script has none there")
        for name, value in self._named.items():
            if name in share and (name,) not in self._parts and not _is_same_container(value, share[name]):
                problem = (
                    f"{name} is a {type(value).__name__}, and was saved as a {type(share[name]).__name__}"
                )
                raise _misfit(step, problem)
        with _loading(step, "the state"):
            self._plain.check(dict(trees.walk(share)), record["plain"])

    def _check_resize(self, saved: Saved, reader: shares.Reader) -> None:
        """Raise if rank 0's state cannot stand for that of all ranks. Only rank 0 reads every share for this."""

        @_resuming()
        def problem() -> str:
            differing, own = reader.differing_paths(), set()
            for root, part in self._parts.items():
                inside = {path for path in differing if path[: len(root)] == root}
                differing -= inside
                try:
                    if part.check_resizable(trees.name_of(root), [path[len(root) :] for path in inside]):
                        own.add(trees.name_of(root))
                except Misfit as error:
                    return str(error)
            own |= {trees.name_of(path[:2]) for path in differing if path[0] in self._named}
            own |= {f"the gradients of {trees.name_of(path[2])}" for path in differing if path[0] == RECORD}
            if own:
                names = ", ".join(sorted(own))[:500]
                self._ranks.say(f"the ranks differed in {names}. At the new size, all go on from rank 0's.")
            return ""

        if text := self._ranks.ask_rank_0(problem):
            sizes = f"{saved.world_size} ranks and now there are {self._ranks.world_size}"
            raise CheckpointError(f"step {saved.step} was saved by {sizes}, but {text}.")

    def _restore_total(self, saved: tuple[int, int], follows_size: bool, is_resized: bool) -> None:
        asked, used = saved
        if asked == self._asked_total or follows_size:
            self.total = used
        if self.total != self._asked_total:
            self._ranks.say(
                f"the script asks for {self._asked_total} steps since a resize. "
                f"That number follows the world size, so the job keeps its {used}."
            )
        elif is_resized and self.total != used:
            self._ranks.say(
                f"the script has changed the number of steps from {used} to {self.total}, in a new run at another "
                "world size. The new number is used."
            )

    def _load(self, step: int, share: dict[str, Any], is_resized: bool) -> None:
        record = share[RECORD]
        self._devices.note_saved(record["devices"].values())
        moved = {
            path: trees.at(share, path).to(self._devices.of(each)) for path, each in record["devices"].items()
        }
        share = trees.replaced(share, moved)
        # A generator that starts alike on all ranks is meant to stay alike. Any other needs a stream of its own.
        own = {path: part for path, part in self._parts.items() if isinstance(part, Generator) and is_resized}
        firsts = [own_generators.fingerprint(part.value) for part in own.values()]
        theirs = (self._ranks.ask_rank_0(lambda: firsts) or []) if is_resized else []
        # Replaying DDP's buckets runs its communication hook, so the hook's state is loaded afterwards.
        self._restore_buckets({} if is_resized else record["extras"])
        for path, part in self._parts.items():
            if path in record["kinds"]:
                with _loading(step, trees.name_of(path)):
                    load = part.load_resized if is_resized else part.load
                    load(trees.at(share, path), record["extras"][path])
        for part, first in zip(own.values(), firsts, strict=True):
            if first not in theirs:
                own_generators.reseed(part.value, step, self._ranks.rank)
        for name in sorted(self._dropped & share.keys()):
            self._ranks.say(f"{name} is None, so the checkpoint's {name} is dropped")
        for name, value in self._named.items():
            if name not in share:
                self._ranks.say(f"the checkpoint lacks {name}, which starts as the script has made it")
                continue
            with _loading(step, name):
                self._plain.restore(value, share[name], (name,), record["plain"], self._parts)

    def _restore_buckets(self, extras: dict[Path, dict[str, Any]]) -> None:
        for path, part in self._parts.items():
            if isinstance(part, Model):
                ddp.restore(part.outermost, extras.get(path, {}).get("ddp"))

    def _model_of(self, path: Path) -> Any:
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        return next((self._sharded[prefix] for prefix in prefixes if prefix in self._sharded), None)

    def _count_batches(self) -> dict[Path, int]:
        return {path: part.batches_taken() for path, part in self._parts.items() if isinstance(part, Loader)}


class _Roots:
    """Gives what generators are sought in: the state, and what the script's variables refer to by now."""

    def __init__(self, named: dict[str, Any]) -> None:
        self._named = named
        self._variables: Callable[[], dict[str, Any]] = dict
        self._names: set[str] = set()

    def follow(self, variables: Callable[[], dict[str, Any]]) -> None:
        """Add the variables that exist now. One that only the loop sets cannot be read before it is set again."""
        self._variables, self._names = variables, set(variables())

    def __call__(self) -> dict[str, Any]:
        variables = {name: each for name, each in self._variables().items() if name in self._names}
        return self._named | own_generators.as_roots(variables)


def _models_in(named: dict[str, Any]) -> dict[str, Any]:
    found = trees.walk(named, (), saves_itself)
    return {trees.name_of(path): each for path, each in found if trees.is_a(each, "torch.nn", "Module")}


def _this_run() -> str | None:
    return os.environ.get("ELAUNCH_RUN")


def _is_same_container(live: Any, saved: Any) -> bool:
    if trees.is_array(live):
        return trees.is_array(saved) and is_tensor(live) == is_tensor(saved)
    return isinstance(saved, dict) if isinstance(live, dict) else type(live) is type(saved)


def _cannot_restore(name: str, value: Any) -> str:
    if trees.is_a(value, "torch.utils.data", "DataLoader"):
        return (
            f"{name} is a DataLoader, which cannot save its position. Give it an ElasticSampler as its "
            "batch_sampler, or use torchdata's StatefulDataLoader."
        )
    return (
        f"{name} is of type {type(value).__name__}, which steps() cannot restore in place. Keep it in a dict and give "
        "that, or give it state_dict() and load_state_dict()."
    )


def _misfit(step: int, problem: str, remedy: str = "Undo the change to the script") -> CheckpointError:
    return CheckpointError(
        f"the checkpoint of step {step} does not fit: {problem}. {remedy}. To start afresh, give a new folder for "
        "checkpoints."
    )


@contextlib.contextmanager
def _saving(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{name} cannot be saved ({_summary(error)}). Give steps() only objects with a working state_dict(), "
            "and values that pickle: no lambdas, generators or open files."
        ) from None


@contextlib.contextmanager
def _loading(step: int, name: str) -> Iterator[None]:
    try:
        with _resuming():
            yield
    except Misfit as error:
        raise _misfit(step, f"in {name}, {error}") from None
    except (ValueError, KeyError, IndexError, TypeError, AssertionError, RuntimeError) as error:
        # The cause stays in the traceback, since it may be another, such as a lack of memory.
        raise _misfit(step, f"loading {name} failed ({_summary(error)})") from error


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
