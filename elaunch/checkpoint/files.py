"""Collects the files that a script writes inside `with checkpoint.writing(step)`."""

import contextlib
import io
import json
import os
import shutil
import stat
import tempfile
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from elaunch import linux
from elaunch.checkpoint.backend import CheckpointBackend
from elaunch.checkpoint.pieces import FilePiece, Payload, Piece
from elaunch.checkpoint.records import FILES, MAX_FILES, MAX_NAMES_BYTES, BlobKind, CheckpointError

_MAX_FILES_IN_MEMORY = 64  # each takes a descriptor
_ROOM_STEP_BYTES = 32 * 2**20
_TORCH_SAVE_THREAD = "AsyncCheckpointExecutor"


class Files:
    """Takes this rank's files through `path`, which is an empty folder of its own, through `url`, or both."""

    def __init__(self, backend: CheckpointBackend) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="writing-", dir=backend.scratch()))
        self._rank, self._staged = backend.rank, StagedFiles(self.path, backend)
        self._earlier_threads = set(threading.enumerate())

    @cached_property
    def url(self) -> str:
        """Return an fsspec URL, valid in this process.

        What is written through it stays in memory while there is room.
        """
        from elaunch.checkpoint import filesystem

        return filesystem.mount(self._staged)

    def _collect(self) -> Payload:
        for thread in set(threading.enumerate()) - self._earlier_threads:
            # dcp.async_save may not have opened a file yet.
            if thread.name.startswith(_TORCH_SAVE_THREAD):
                thread.join()
        if unfinished := self._staged.open_names() or _open_for_writing(self.path):
            raise CheckpointError(
                f"{unfinished[0]} is still open. Close it, and wait for any write in the background, "
                "inside the `with checkpoint.writing()` block."
            )
        if not self.path.is_dir():  # or an empty checkpoint would take the place of a good one
            raise CheckpointError(
                f"{self.path} is gone. Leave files.path in place until the block has ended."
            )
        paths, folders = self._staged.paths(), self._staged.folders()
        filled = {name.rpartition("/")[0] for name in (*paths, *folders)}
        parents = {str(parent) for name in filled for parent in (Path(name), *Path(name).parents)}
        if both := sorted(paths.keys() & (parents | folders)):
            raise CheckpointError(f"{both[0]!r} is both a file and a folder. Give one of them another name.")
        blobs: dict[str, list[Piece]] = {FILES + name: [] for name in folders - filled}
        kinds: dict[str, BlobKind] = dict.fromkeys(blobs, "folder")
        for name, path in paths.items():
            if not path.is_file():
                raise CheckpointError(f"{name!r} cannot be saved. Write ordinary files and folders.")
            blobs[FILES + name] = [FilePiece(path)]
            if path.is_relative_to(self.path) and path.stat().st_mode & stat.S_IXUSR:
                kinds[FILES + name] = "executable"
        if unprintable := [name for name in blobs if not name.isprintable()]:
            raise CheckpointError(f"{unprintable[0]!r} cannot be saved. Give files printable names.")
        if len(blobs) > MAX_FILES or sum(len(json.dumps(name)) for name in blobs) > MAX_NAMES_BYTES:
            raise _too_many()
        return Payload(self._rank, dict(sorted(blobs.items())), kinds)

    def _discard(self) -> None:
        if "url" in vars(self):
            from elaunch.checkpoint import filesystem

            filesystem.unmount(self.url)
        self._staged.close()
        shutil.rmtree(self.path, ignore_errors=True)


class StagedFiles:
    """Keeps files in a folder or in memory, where fsync costs nothing."""

    def __init__(self, folder: Path, backend: CheckpointBackend) -> None:
        self._folder, self._backend = folder, backend
        self._in_memory: dict[str, int] = {}
        self._writers: dict[_Writer, str] = {}
        self.uncommitted: list[str] = []  # the files of an fsspec transaction that has not ended

    def paths(self) -> dict[str, Path]:
        found = {name: Path(f"/proc/self/fd/{fd}") for name, fd in self._in_memory.copy().items()}
        for parent, folders, names in os.walk(self._folder, onerror=_raise_unless_gone):
            links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
            for path in (Path(parent, name) for name in names + links):
                found[str(path.relative_to(self._folder))] = path
            if len(found) > MAX_FILES:
                raise _too_many()
        return found

    def folders(self) -> set[str]:
        inside = (parent for parent, _, _ in os.walk(self._folder, onerror=_raise_unless_gone))
        return {os.path.relpath(parent, self._folder) for parent in inside} - {"."}

    def make_folder(self, name: str) -> None:
        (self._folder / name).mkdir(parents=True, exist_ok=True)

    def remove_folder(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # it held only files in memory
            (self._folder / name).rmdir()

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for name, path in self.paths().items():
            with contextlib.suppress(FileNotFoundError):  # another thread has renamed it
                sizes[name] = path.stat().st_size
        return sizes

    def open_names(self) -> list[str]:
        return [*self.uncommitted, *(name for writer, name in self._writers.items() if not writer.closed)]

    def open(self, name: str, mode: str) -> Any:
        if mode == "wb" and len(self._in_memory) < _MAX_FILES_IN_MEMORY and self._backend.has_room(0):
            with contextlib.suppress(FileNotFoundError):
                self.remove(name)
            self._in_memory[name] = linux.memfd_create("elaunch-file")
            writer = _Writer(self, name, self._in_memory[name], self._backend)
            self._writers[writer] = name
            return io.BufferedWriter(writer)
        if mode == "rb" and name in self._in_memory:
            return open(f"/proc/self/fd/{self._in_memory[name]}", mode)
        return open(self.move_to_folder(name), mode)

    def move_to_folder(self, name: str) -> Path:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in self._in_memory:
            shutil.copyfile(f"/proc/self/fd/{self._in_memory[name]}", path)
            os.close(self._in_memory.pop(name))
        return path

    def rename(self, name: str, new_name: str) -> None:
        if name != new_name:
            with contextlib.suppress(FileNotFoundError):
                self.remove(new_name)
        if name in self._in_memory:
            self._in_memory[new_name] = self._in_memory.pop(name)
        else:
            (self._folder / name).replace(self.move_to_folder(new_name))

    def remove(self, name: str) -> None:
        if name in self._in_memory:
            os.close(self._in_memory.pop(name))
        else:
            (self._folder / name).unlink()

    def close(self) -> None:
        while self._in_memory:
            os.close(self._in_memory.popitem()[1])


class _Writer(io.FileIO):
    """Writes a file in memory, and moves it to the folder when memory runs short."""

    def __init__(self, files: StagedFiles, name: str, fd: int, backend: CheckpointBackend) -> None:
        super().__init__(os.dup(fd), "wb")
        self._files, self._name, self._backend = files, name, backend
        self._allowed: int | None = 2**20  # None once it has moved

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        if self._allowed is not None and self.tell() + size > self._allowed:
            if self._backend.has_room(size + _ROOM_STEP_BYTES):
                self._allowed = self.tell() + size + _ROOM_STEP_BYTES
            else:
                with open(self._files.move_to_folder(self._name), "r+b", buffering=0) as moved:
                    moved.seek(self.tell())
                    os.dup2(moved.fileno(), self.fileno(), inheritable=False)
                self._allowed = None
        return super().write(data)


def _too_many() -> CheckpointError:
    return CheckpointError(
        f"a rank may save {MAX_FILES} files at most, with {MAX_NAMES_BYTES // 2**20} MiB of names. "
        "Pack them into an archive."
    )


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise CheckpointError(f"{error.filename} cannot be saved ({error.strerror}). Make it readable.")


def _open_for_writing(folder: Path) -> list[str]:
    found, prefix = [], os.path.join(os.path.realpath(folder), "")
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            link = f"/proc/self/fd/{fd}"
            # The link's mode shows how the file was opened.
            if (target := os.readlink(link)).startswith(prefix) and os.lstat(link).st_mode & 0o200:
                found.append(target.removeprefix(prefix))
    return found
