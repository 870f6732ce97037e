"""Saves a training's state without stalling it, and stores only once what the ranks have in common.

Parameters and optimizer state change only in an optimizer's step. So they are copied during the next forward and
backward passes, and that step waits for them. A tensor that changes during its copy all the same costs that one save,
and is copied at once from then on.
"""

import atexit
import functools
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from elaunch.checkpoint import api
from elaunch.checkpoint.arrays import Array
from elaunch.checkpoint.client import HolderClient
from elaunch.checkpoint.copying import Copying, can_wait
from elaunch.checkpoint.objects import Encoded, Sharing
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.storage import on_thread
from elaunch.training import trees
from elaunch.training.background import BackgroundSave, Comparison
from elaunch.training.ranks import Ranks
from elaunch.training.readiness import Readiness
from elaunch.training.replicas import Replicas

LARGE_BYTES = 256 * 2**10  # a smaller array is copied faster than it is watched or compared

_EXIT_WAIT_S = 2.0


class Saver:
    """Serves one training. Every rank must make the same calls of `save`."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._replicas = ranks, Replicas(ranks.world_size)
        backend = api.current().backend
        self._readiness = Readiness(backend) if isinstance(backend, HolderClient) else None
        self._running: BackgroundSave | None = None
        self._names: dict[Array, str] = {}  # of the arrays that the running save copies later
        self._restless: set[str] = set()  # these have changed during a copy
        self._owners: dict[str, int] = {}
        self._counted_owners: dict[str, int] | None = None  # at the last save that counted
        self._waited_for_rank_0_s = 0.0
        self._hook: Any = None
        if optimizers := sys.modules.get("torch.optim.optimizer"):
            self._hook = optimizers.register_optimizer_step_pre_hook(self._before_optimizer_step)
        atexit.register(self._at_exit, os.getpid())

    def close(self) -> None:
        if self._running:
            self._running.hold_training()
        if self._hook:
            self._hook.remove()

    def reuse_buffers(self, devices: Iterable[str]) -> None:
        """Have the holder get ready for the first save, with the last round's buffers if there was one."""
        if self._readiness:
            self._readiness.reuse_buffers(devices)

    def save(
        self, step: int, state: object, stable: Iterable[Any] | None, first_state: object = None
    ) -> None:
        """Save this rank's state. `stable` are the tensors that only an optimizer changes.

        Without them the save is sure to count, and stalls for the whole copy. If only rank 0's state has what the ranks
        have in common, all give their own version of that as `first_state`, so that they can share the work.
        """
        process, rank = api.current(), self._ranks.rank
        with process.saving(step) as saving:
            encoded = Encoded(state)
            in_background = stable is not None and self._readiness is not None
            named = Encoded(first_state).named if rank and in_background and first_state else encoded.named
            least = LARGE_BYTES if in_background else 1
            large = {name: each for name, each in named.items() if each.size >= least}
            addresses = _addresses(stable if stable and in_background else ())
            waiting = {
                name: each for name, each in large.items() if each.address in addresses and can_wait(each)
            }
            sharing, comparison = self._share(encoded, large, waiting, first_state is None, in_background)
            if self._counted_owners is not None and self._counted_owners != self._owners:
                process.baseline.note_moved(self._counted_owners | self._owners)
            payload = encoded.payload(rank, sharing)
            if comparison or waiting:
                self._names = {each: name for name, each in waiting.items() if name not in self._restless}
                self._begin(saving, payload, comparison, [*encoded.arrays, *named.values()])
            else:
                saving.finish(payload)
                self._note_counted()

    def _share(
        self,
        encoded: Encoded,
        large: dict[str, Array],
        waiting: dict[str, Array],
        is_in_every_state: bool,
        in_background: bool,
    ) -> tuple[Sharing, Comparison | None]:
        """Agree with rank 0 on who stores what. Arrays that cannot wait are compared now, and are rank 0's to store."""
        ranks, replicas, self._owners = self._ranks, self._replicas, {}
        if ranks.world_size == 1 or not (is_in_every_state or in_background):
            return Sharing({}, {}), None
        digest = functools.cache(lambda name: trees.digest(large[name].value))
        for name in large.keys() - waiting.keys() if is_in_every_state else ():
            digest(name)  # All ranks do this at the same time.

        def plan() -> tuple[str, dict[str, int], dict[str, str | None]]:
            alike = waiting.keys() - replicas.differing if replicas.is_usable else set()
            sizes = {name: each.size for name, each in waiting.items() if name in alike}
            others = sum(each.size for name, each in encoded.named.items() if name not in sizes)
            now = large.keys() - (waiting.keys() if replicas.is_usable else set())
            digests = {name: digest(name) for name in now if is_in_every_state}
            return replicas.new_topic(), replicas.assign(sizes, others), digests

        asked_at = time.monotonic()
        topic, owners, digests = ranks.ask_rank_0(plan) or ("", {}, {})
        # That is no cost of the save: rank 0 counts its own time, and the next collective would wait for it anyway.
        self._waited_for_rank_0_s = time.monotonic() - asked_at if ranks.rank else 0.0
        self._owners = owners
        same = [name for name in digests if name in large and digest(name) == digests[name]]
        own = {name for name, owner in owners.items() if owner == ranks.rank}
        lent = {name: waiting[name] for name in own if name in waiting}
        borrowed = {
            name: owner
            for name, owner in owners.items()
            if name not in own and name in waiting and encoded.named.get(name) is waiting[name]
        }
        compared = {name: waiting[name] for name in (*lent, *borrowed)}
        comparison = Comparison(replicas, topic, ranks.rank, compared, sorted(own - lent.keys()))
        if ranks.rank:
            borrowed |= dict.fromkeys(same, 0)
        else:
            lent |= {name: large[name] for name in same}
        return Sharing(borrowed, lent), comparison if owners else None

    def _begin(
        self, saving: api.Saving, payload: Payload, comparison: Comparison | None, arrays: list[Array]
    ) -> None:
        """Copy what cannot wait, and leave the rest to a thread."""
        readiness, size, started = self._readiness, payload.share.size, None
        assert readiness
        if opened := saving.open(payload, readiness.may_skip(size)):
            try:
                digested = set(comparison.arrays.values() if comparison else ())
                started = opened, Copying(payload, opened.buffer, self._names.keys(), digested)
            except BaseException:
                opened.close()
                raise
        self._running = running = BackgroundSave(started, comparison)
        api.current().finish_earlier = self._finish
        if opened and not opened.buffer:  # It goes to storage from the script's own memory.
            readiness.is_short_of_memory = True
            on_thread(running.run)
            self._finish()
            return
        for each in arrays:
            each.let_go()
        readiness.follow_save(size, payload.gpu, self._names, not opened, running.is_over)
        running.stall_s = time.monotonic() - saving.began_at - self._waited_for_rank_0_s
        on_thread(running.run)

    def _finish(self) -> None:
        if not (running := self._running):
            return
        running.wait()
        self._restless.update(self._names[each] for each in running.changed)
        self._running, self._names = None, {}
        if running.counts:
            self._note_counted()
        if running.error:
            raise running.error

    def _note_counted(self) -> None:
        self._counted_owners = self._owners
        if self._readiness:
            self._readiness.saved_at = time.monotonic()

    def _before_optimizer_step(self, _: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if sys.modules["torch"].compiler.is_compiling() or not (running := self._running):
            return None
        closure = options.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not callable(closure):
            running.hold_training()
            return None

        @functools.wraps(closure)
        def passes(*arguments: Any, **options: Any) -> Any:
            """Lightning runs the forward and backward passes inside the step."""
            loss = closure(*arguments, **options)
            running.hold_training()
            return loss

        if "closure" in options:
            return arguments, options | {"closure": passes}
        return (arguments[0], passes, *arguments[2:]), options

    def _at_exit(self, pid: int) -> None:
        """Let a save that is under way end, so that a script which has raised loses no finished step."""
        if self._running and os.getpid() == pid:
            self._running.wait(_EXIT_WAIT_S)


def _addresses(tensors: Iterable[Any]) -> set[int]:
    torch = sys.modules.get("torch")
    plain = (torch.Tensor, torch.nn.Parameter) if torch else ()
    return {
        each.data_ptr() for each in tensors if type(each) in plain and torch and each.layout is torch.strided
    }


def stable_tensors(models: Iterable[Any], optimizers: Iterable[Any]) -> Iterator[Any]:
    """Yield the parameters, their gradients and the optimizers' state."""
    for model in models:
        for parameter in model.parameters():
            yield from (parameter, parameter.grad)
    for optimizer in optimizers:
        for state in getattr(optimizer, "state", {}).values():
            yield from state.values() if isinstance(state, dict) else ()
