"""Keeps the workers' checkpoints, in a process of its own: the holder."""

import os

from elaunch.agent.checkpoints.status import CheckpointStatus
from elaunch.agent.declaration import Action, Feature, Parts
from elaunch.agent.options import Flag, Options, declare, options
from elaunch.agent.service import LocalNode
from elaunch.errors import ConfigError
from elaunch.parsing import MAX_SECONDS


@options
class CheckpointOptions(Options):
    checkpoint_dir: str | None = declare(
        None,
        Flag(
            "Checkpoints",
            "FOLDER",
            "Store checkpoints here, and resume from here. Default: a new folder in ./checkpoints.",
        ),
    )
    checkpoint_every: float = declare(
        300.0, Flag("Checkpoints", "SECONDS", "How often the newest is written there.", (0, int(MAX_SECONDS)))
    )
    checkpoint_copies: int = declare(
        2, Flag("Checkpoints", "N", "How many nodes keep each rank's save in memory.", (1, 16))
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # The folder is not touched here, since its file system may hang.
        folder = os.fspath(self.checkpoint_dir or os.environ.get("ELAUNCH_CHECKPOINT_DIR", "")).strip()
        if "://" in folder or "\0" in folder:
            raise ConfigError(f"--checkpoint-dir is {folder!r}. Give a folder that every node has mounted.")
        self.checkpoint_dir = os.path.abspath(os.path.expanduser(folder)) if folder else None


def parts(node: LocalNode) -> Parts:
    from elaunch.agent.checkpoints.service import Checkpoints

    yield Checkpoints


SAVE = Action(
    "checkpoint",
    "Have the workers save now, and wait until that checkpoint is safe.",
    "waiting for the workers to call checkpoint.due() and save",
)
FEATURE = Feature(
    parts,
    variables=["ELAUNCH_CHECKPOINT_DIR"],
    exit_statuses={os.EX_IOERR: "when the last checkpoint is not in storage"},
    actions=[SAVE],
    statuses={"checkpoint": CheckpointStatus},
    notices={"checkpoint": "routine"},
)
