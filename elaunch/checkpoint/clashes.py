"""Finds the names under which the ranks of one checkpoint have saved different things."""

from collections.abc import Collection
from pathlib import PurePosixPath

from elaunch.checkpoint.records import Blob


def clashing_names(blobs: Collection[Blob]) -> set[str]:
    """Return the files that differ between ranks or are another rank's folder, and all that lies beneath those."""
    digests: dict[str, set[str]] = {}
    paths = {blob.name: [blob.name, *map(str, PurePosixPath(blob.name).parents)] for blob in blobs}
    folders = {parent for path in paths.values() for parent in path[1:]}
    for blob in blobs:
        if blob.kind == "folder":
            folders.add(blob.name)
        else:
            digests.setdefault(blob.name, set()).add(blob.digest)
    files = {name for name, found in digests.items() if len(found) > 1 or name in folders}
    return {name for name, path in paths.items() if not files.isdisjoint(path)}
