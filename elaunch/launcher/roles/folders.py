"""Where each unit keeps its checkpoints."""

from collections.abc import Sequence
from typing import NamedTuple

from elaunch.errors import ConfigError
from elaunch.launcher.config import LaunchConfig


class Folders(NamedTuple):
    own: str
    # The role's checkpoints are in one of these if it has been run in another way: as a job without roles, or with
    # another number of units.
    others: tuple[str, ...]


def uses_the_jobs(role: LaunchConfig, job: LaunchConfig) -> bool:
    return role.checkpoint_dir in (None, job.checkpoint_dir)


def folders_of(role: LaunchConfig, job: LaunchConfig, default: str, index: int | None) -> Folders:
    """Returns the folders of a role's only unit, or of the one with that index."""
    shared, others = (job.checkpoint_dir or default).rstrip("/"), []
    folder = (role.checkpoint_dir or "").rstrip("/")
    if uses_the_jobs(role, job):
        folder, others = f"{shared}/{role.role}", [shared]
    others.append(f"{folder}/0" if index is None else folder)
    is_named = bool(role.checkpoint_dir) and not role.resume_from
    return Folders(folder if index is None else f"{folder}/{index}", tuple(others) if is_named else ())


def check_apart(roles: Sequence[LaunchConfig], job: LaunchConfig) -> None:
    """Refuses two roles in one folder, since each would resume from the other's checkpoints."""
    owners: dict[str, str] = {}
    for role in roles:
        folder = folders_of(role, job, "", None).own
        if (other := owners.setdefault(folder, role.role)) != role.role:
            raise ConfigError(
                f"roles {other} and {role.role} would both save in {folder}. Give each its own checkpoint_dir, "
                "or give one for the whole job."
            )


def check_not_elsewhere(folders: Folders) -> None:
    """Refuses to start from scratch beside checkpoints that a change of the job has left behind. It blocks."""
    found = next(filter(_has_steps, folders.others), None)
    if found and _has_steps(folders.own) is False:
        raise ConfigError(
            f"it saves in {folders.own}, and would not resume from the checkpoints in {found}. "
            f"Move their step-* folders to the role that they belong to, or give a new checkpoint_dir."
        )


def _has_steps(folder: str) -> bool | None:
    """Returns None if the folder cannot be read, which the unit reports once it needs a checkpoint."""
    from elaunch.checkpoint.archive import Archive
    from elaunch.checkpoint.records import CheckpointError, Unavailable

    try:
        return bool(Archive(folder).listing.steps)
    except Unavailable:
        return None
    except CheckpointError:
        return False
