"""Adds a training's progress to a framework's checkpoint, and restores it at a resume."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from elaunch import checkpoint
from elaunch.checkpoint.loading import Stored
from elaunch.integrations import rank_state
from elaunch.integrations.feed import Feed
from elaunch.integrations.plan import Plan
from elaunch.integrations.tuning import Tuning
from elaunch.training import ddp, generators, own_generators, reach
from elaunch.training.attributes import Attributes
from elaunch.training.devices import Devices, choose_rooms
from elaunch.training.ranks import Ranks
from elaunch.training.saver import Saver
from elaunch.training.variables import visible_in

KEY = "elaunch"  # of each rank's record, in the object that it saves
VERSION = 2  # version 1 had no records
_OPTIMIZERS = ("optimizer.state.", "optimizer_states.")  # in the Trainer's object, and in Lightning's


class Progress:
    """Holds rank 0's record in `first`, and this rank's in `own`. They are empty unless a checkpoint has records.

    `state` is the object that rank 0 saved, or None if the checkpoint is made of files.
    """

    def __init__(self, saved: checkpoint.Saved | None, rank: int, world_size: int, device: Any) -> None:
        self._rank, self._step = rank, saved.step if saved else 0
        self.saver, self._device = Saver(Ranks((rank, world_size))), str(device)
        self.state: dict[str, Any] | None = saved._load(0, self._choose_rooms) if saved else None
        self.own_state = self.state
        self.first: dict[str, Any] = {}
        self.own: dict[str, Any] = {}
        if saved:
            self._read(saved, rank % saved.world_size)
        self.is_resized = saved is not None and saved.world_size != world_size
        self._switches: dict[tuple[str, str], bool] = {}  # as they are when the training has begun
        self._attributes: Attributes | None = None
        self._variables = own_generators.roots_among(_scripts_variables())
        self.rewind()
        self.tuning = Tuning(self.first.get("tuning"), self.plan)
        if saved and not self.first:
            self.plan.say(
                f"step {saved.step} was saved by an earlier release, without all that makes a resume exact. "
                "Later resumes will be exact."
            )

    def _choose_rooms(self, stored: list[Stored]) -> list[Any]:
        """Have the optimizers' state loaded straight onto this rank's GPU, unless the state spans several."""
        is_on_one = self._device.startswith("cuda") and len({each.device for each in stored} - {"cpu"}) == 1
        return choose_rooms(
            stored, Devices([self._device]), {}, lambda name: is_on_one and name.startswith(_OPTIMIZERS)
        )

    def rewind(self) -> None:
        """Forget what has happened since the checkpoint."""
        self.plan = Plan(self.first.get("plan"), self.is_resized, speaks=self._rank == 0)
        self.feed = Feed(self.plan, self._rank)
        self._put_back: list[Callable[[], None]] = []

    def follow(self, model: Any, callbacks: list[Any], others: Callable[[], dict[str, Any]]) -> None:
        """Name what may hold state that no checkpoint of the framework has. Only generators are sought in `others`."""
        named: dict[str, Any] = {}
        for each in callbacks:
            name = type(each).__name__
            named[f"{name} {len(named)}" if name in named else name] = each
        self._model, self._callbacks = model, named
        self._generators = own_generators.OwnGenerators(
            lambda: {"model": model} | named | self._variables | others(), self.plan.say
        )

    def _owners(self) -> dict[str, Any]:
        """Return what has attributes to save. A callback with a `state_dict` has chosen, except for its models."""
        owners = {"model": self._model}
        for name, callback in self._callbacks.items():
            own = reach.scripts_classes(type(callback))
            if own and not any("state_dict" in vars(kind) for kind in own):
                owners[name] = callback
            else:
                inside = reach.attributes_of(callback).items()
                owners |= {f"{name}.{key}": each for key, each in inside if isinstance(each, torch.nn.Module)}
        return owners

    def _read(self, saved: checkpoint.Saved, rank: int) -> None:
        if self.state is None:
            paths = [_record_path(saved.path, each) for each in (0, rank)]
            if paths[0].exists():
                self.first, self.own = (torch.load(path, "cpu", weights_only=False) for path in paths)
        else:
            self.own_state = saved.load(rank=rank) if rank else self.state
            if not isinstance(self.state, dict) or not ({KEY, "files", "loops"} & self.state.keys()):
                raise checkpoint.CheckpointError(
                    f"step {saved.step} was not saved by CheckpointCallback. Give this job a folder of its own."
                )
            if KEY in self.state and self.own_state:
                self.first, self.own = self.state[KEY], self.own_state[KEY]
        if self.first.get("version", VERSION) > VERSION:
            raise checkpoint.CheckpointError(
                f"step {saved.step} was saved by a later release of elaunch. Upgrade elaunch to resume from it."
            )

    def capture(self, model: Any, **more: Any) -> dict[str, Any]:
        """Return this rank's record. Every rank must call this."""
        record = {"version": VERSION, "plan": self.plan.capture(), "feed": self.feed.capture()}
        # Only what the training has changed is saved, so that an edit to the script applies.
        record["switches"] = dict(rank_state.switches(model).items() - self._switches.items())
        self._generators.look(leaving=self.feed.saved_generators())
        record["own_generators"] = self._generators.capture()
        record["attributes"] = self._attributes and self._attributes.capture()
        return record | {"tuning": self.tuning.capture(), "rank": rank_state.capture(model)} | more

    def write(self, folder: Path, record: dict[str, Any]) -> None:
        """Add this rank's record to a checkpoint that is made of files."""
        torch.save(record, _record_path(folder, self._rank))

    def find_place(self) -> None:
        """Tell the feed where the checkpoint left off. The plan must have chosen its batch."""
        saved = (self.first if self.is_resized else self.own)["feed"]
        if self.is_resized and not self.plan.is_dealt and self._rank:
            # Rank 0's generators could make this rank draw rank 0's samples.
            saved = {key: saved[key] for key in saved.keys() - {"origin", "at_start"}}
        self.feed.resume(saved["epoch"], self.plan.convert(saved["used"]), saved)

    def start(
        self,
        model: Any,
        optimizers: list[Any],
        schedulers: list[Any],
        states: list[tuple[Any, Any]],
        has_own_hooks: bool,
    ) -> None:
        """Call this between the framework's loading and the hooks that begin a training.

        `states` pairs callbacks with their saved state. `has_own_hooks` is whether any such hook is the script's.
        """
        ddp.restore(model, self.own["rank"]["ddp"] if self.own and not self.is_resized else None)
        self.tuning.after_loading(optimizers, schedulers)
        if self.own:
            states = [*((each, each.state_dict()) for each in schedulers), *states]
            self._put_back = [rank_state.snapshot(optimizers, states)]
            if has_own_hooks:
                self._put_back.append(rank_state.snapshot_weights(model, optimizers))

    def restore(self, model: Any) -> None:
        """Make this rank's state what it was at the save. Call this again after any hook that had run by then."""
        self._switches = self._switches or rank_state.switches(model)
        self._attributes = self._attributes or Attributes(self._owners().copy, (), self.plan.say)
        if not self.own:
            return
        for put_back in self._put_back:
            put_back()
        rank_state.set_switches(model, self._switches | self.own["switches"])
        self.feed.resume_between_epochs()
        rank_state.restore(model, self.own["rank"])
        self._attributes.restore(self.own.get("attributes"), self.is_resized)
        if self.is_resized:
            self._generators.restore(self.first.get("own_generators", {}), (self._step, self._rank))
            generators.reseed(self.first["rank"]["generators"], self._step, self._rank)
        else:
            self._generators.restore(self.own.get("own_generators", {}))
            generators.restore(self.own["rank"]["generators"])

    def settle(self) -> None:
        """Call this when the resume is over. It frees the copies of the saved state, which may be large."""
        self.plan.settle()
        if self._put_back:
            self.saver.reuse_buffers([self._device])
        self._put_back = []

    def is_finished(self, limits: Any) -> bool:
        """Return whether the checkpoint's training had ended, and if so, say that. Other limits undo the end.

        A stop that a callback asked for without an evaluation is taken for a time limit, which a new run outlasts.
        """
        end = self.first.get("end")
        is_new_run = os.environ.get("ELAUNCH_ROUND", "0") == "0"
        if not end or end["limits"] != limits or (end["is_pause"] and is_new_run):
            return False
        self.feed.resume_at_end()
        self.plan.say(
            f"the training had finished at step {self._step}. To train on, raise the number of steps or epochs. "
            "To start afresh, give a new folder for checkpoints."
        )
        return True


def _scripts_variables() -> dict[str, Any]:
    """Return the variables of the script's function that has started the training."""
    frame: FrameType | None = sys._getframe()
    while frame and not reach.is_scripts(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return visible_in(frame) if frame else {}


def _record_path(folder: Path, rank: int) -> Path:
    return folder / f"{KEY}-{rank}.pt"
