"""Keeps the workers' checkpoints, in a process of its own: the holder."""

import os

from elaunch.agent.checkpoints.status import CheckpointStatus
from elaunch.agent.declaration import Action, Feature, Parts, SharedFolder
from elaunch.agent.options import MAX_COUNT, Flag, Options, declare, options
from elaunch.agent.service import LocalNode
from elaunch.folders import is_url, named_folder
from elaunch.parsing import MAX_SECONDS

START = "elaunch.checkpoint.start"  # the host keeps under this name what --resume-from led to at the launch


@options
class CheckpointOptions(Options):
    checkpoint_dir: str | None = declare(
        None,
        Flag(
            "Checkpoints",
            "FOLDER",
            "Store checkpoints in this folder or bucket, and resume from it. Default: a new folder in ./checkpoints.",
        ),
    )
    checkpoint_every: float = declare(
        300.0, Flag("Checkpoints", "SECONDS", "How often the newest is written there.", (0, int(MAX_SECONDS)))
    )
    checkpoint_copies: int = declare(
        2, Flag("Checkpoints", "N", "How many nodes keep each rank's save in memory.", (1, 16))
    )
    checkpoint_keep: int | None = declare(
        None,
        Flag(
            "Checkpoints",
            "N",
            "Keep the last N in storage. Default: as the run before, or 3.",
            (1, MAX_COUNT),
        ),
    )
    checkpoint_keep_every: int | None = declare(
        None,
        Flag("Checkpoints", "STEPS", "Also keep one for each multiple of STEPS; 0 for none.", (0, MAX_COUNT)),
    )
    resume_from: str | None = declare(
        None,
        Flag("Checkpoints", "STEP_FOLDER", "Start from this checkpoint, until the run has one of its own."),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.checkpoint_dir = _folder_of(self.checkpoint_dir)
        start = os.fspath(self.resume_from or "").strip()
        self.resume_from = named_folder("--resume-from", start) if start else None


def _folder_of(checkpoint_dir: str | None) -> str | None:
    folder = os.fspath(checkpoint_dir or os.environ.get("ELAUNCH_CHECKPOINT_DIR", "")).strip()
    return named_folder("--checkpoint-dir", folder) if folder else None


def parts(node: LocalNode) -> Parts:
    from elaunch.agent.checkpoints.service import Checkpoints

    yield Checkpoints


def folder_for_secret(checkpoint_dir: str | None) -> str | None:
    from elaunch.checkpoint import layout, places

    folder = _folder_of(checkpoint_dir)
    # Nothing tells who else can read a bucket.
    if not folder or is_url(folder) or places.wrong_folder(folder):
        return None
    return os.path.join(folder, layout.CLAIMS)


SAVE = Action(
    "checkpoint",
    "Have the workers save now, and wait until that checkpoint is safe.",
    "waiting for the workers to call checkpoint.due() and save",
)
FEATURE = Feature(
    parts,
    variables=["ELAUNCH_CHECKPOINT_DIR"],
    exit_statuses={os.EX_IOERR: "when the last checkpoint is not in storage"},
    shared_folder=SharedFolder("checkpoint_dir", folder_for_secret),
    actions=[SAVE],
    statuses={"checkpoint": CheckpointStatus},
    commands=[f"elaunch.ctl.checkpoint_commands:{name}" for name in ("checkpoints", "export", "rollback")],
    notices={"checkpoint": "routine", "non_finite": "alert"},
)
