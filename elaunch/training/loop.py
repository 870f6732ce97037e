"""`steps()` counts a loop's steps, and saves and restores its state around them."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from elaunch import checkpoint
from elaunch.checkpoint import api
from elaunch.checkpoint.api import is_kept_step
from elaunch.errors import ConfigError
from elaunch.training import position
from elaunch.training.arguments import whole_number
from elaunch.training.ranks import Ranks
from elaunch.training.state import TrainingState
from elaunch.training.variables import Variables
from elaunch.worker import heartbeat, should_stop

_began_in_round: str | None = None


def steps(total: int, /, **state: Any) -> Iterator[int]:
    """Yield 1 to `total`, from where the job left off. Every rank must run the loop.

    `state` names all that the loop changes: objects with `state_dict` and `load_state_dict`, random generators, and
    dicts, lists and arrays. They have been restored in place when this returns, and the global generators follow just
    before the first step. A step is saved, if that is due, when the loop asks for the next. At a planned stop, the
    process exits after that save.
    """
    global _began_in_round
    total, round = whole_number("the number of steps", total, 0), os.environ.get("ELAUNCH_ROUND")
    if round is not None and round == _began_in_round:
        raise checkpoint.CheckpointError(
            "steps() has been called before, and a restart would give the first loop the checkpoint of the second. "
            "Make one loop of them, or run each as a job of its own."
        )
    position.running_step = None  # The script may have left an earlier loop without closing it.
    ranks = Ranks()
    training = TrainingState(ranks, total, state)
    done = 0
    if saved := position.newest_checkpoint():
        training.restore(saved)
        done = saved.step
        if done >= training.total:
            ranks.say(
                f"the checkpoint is of step {done}, so none of the {training.total} steps is left. "
                "To start afresh, give a new folder for checkpoints."
            )
        elif round is None:  # An agent would have said it.
            ranks.say(f"resuming after step {done}")
    _began_in_round = round
    return _run(ranks, training, done, sys._getframe(1), state)


def _run(
    ranks: Ranks, training: TrainingState, done: int, caller: FrameType, state: dict[str, Any]
) -> Iterator[int]:
    variables = Variables(caller, state)
    training.begin(variables.visible)
    try:
        for step in range(done + 1, training.total + 1):
            position.running_step = step
            yield step
            # These come before the heartbeat and the save, so that a job which has just grown goes back.
            variables.check()
            if position.why_weights_matter and not position.has_read_weights:
                _object_to_missing_weights(ranks, training)
            after_step(step, training.save, is_last=step == training.total)
    finally:
        training.saver.close()
        position.end_loop()


def after_step(step: int, save: Callable[[int, bool], None], is_last: bool = False) -> None:
    """Save if that is due, and exit at a planned stop. `save` is also told whether the save must count."""
    heartbeat(step)
    is_due = checkpoint.due()
    must_count = is_last or is_kept_step(step) or (is_due and api.current().is_awaited)
    if is_due or must_count:
        save(step, must_count)
    if should_stop():
        if not must_count:
            save(step, True)
        # If the loop only ended, the script would go on to evaluate and publish a half-trained model.
        sys.exit(128 + signal.SIGTERM)


def _object_to_missing_weights(ranks: Ranks, training: TrainingState) -> None:
    """Refuse the step under torch, which averages over ranks. Any other script may well add up its samples instead."""
    problem = f"{position.why_weights_matter}, or the gradient is not that of the global batch."
    if training.has_torch_model:
        raise ConfigError(f"{problem} If the loss allows for that already, read the attribute once.")
    ranks.say(problem)
    position.has_read_weights = True  # It is said only once.
