"""Saves and loads Lightning's own checkpoint, with each rank's record beside it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from elaunch import checkpoint
from elaunch.integrations.loop import Patches
from elaunch.integrations.progress import KEY, Progress
from elaunch.training.saver import stable_tensors

_NAME = "last.ckpt"


def save(trainer: Any, progress: Progress, step: int, record: dict[str, Any], must_count: bool) -> None:
    """Objects are many times as fast as files. Only its strategy knows how to save a sharded model."""
    strategy = trainer.strategy
    if type(strategy).save_checkpoint.__qualname__ == "Strategy.save_checkpoint":
        state = trainer._checkpoint_connector.dump_checkpoint(False)
        stable = None if must_count else stable_tensors([trainer.lightning_module], trainer.optimizers)
        progress.saver.save(step, (state if trainer.is_global_zero else {}) | {KEY: record}, stable, state)
        return
    with checkpoint.writing(step) as files, Patches() as patches:
        _use_own_path(strategy, path := files.path / _NAME, patches)
        trainer.save_checkpoint(path, weights_only=False)
        progress.write(files.path, record)


def prepare_loading(trainer: Any, progress: Progress, saved: checkpoint.Saved, patches: Patches) -> None:
    """Have Lightning load `saved`. It has chosen its `ckpt_path` before any hook runs, and has yet to read it."""
    is_pending = True

    def resume(plain: Callable[..., None], *arguments: Any, **options: Any) -> None:
        nonlocal is_pending
        if not is_pending:
            return plain(*arguments, **options)
        is_pending, state, progress.state, progress.own_state = False, progress.state, None, None
        with Patches() as loading:
            if state is None:
                _use_own_path(trainer.strategy, path := saved.path / _NAME, loading)
                return plain(path, **options)
            state.pop(KEY, None)
            loading.set(trainer.strategy, "load_checkpoint", lambda *_, **__: state)
            return plain(f"elaunch step {saved.step}", **options)

    def keep_loaded(plain: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Keep our half-applied checkpoint while a finder of learning rate or batch size restores its own."""
        with Patches() as finding:
            finding.set(trainer._checkpoint_connector, "_loaded_checkpoint", {})
            plain(*arguments, **options)

    patches.wrap(trainer._checkpoint_connector, "resume_start", resume)
    patches.wrap(trainer._checkpoint_connector, "restore", keep_loaded)


def _use_own_path(strategy: Any, path: Path, patches: Patches) -> None:
    """Keep a sharding strategy from giving all ranks rank 0's path, which other nodes cannot see."""

    def all_but_the_path(broadcast: Callable[..., Any], value: Any, src: int = 0) -> Any:
        return value if value is path else broadcast(value, src)

    patches.wrap(strategy, "broadcast", all_but_the_path)
