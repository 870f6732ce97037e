"""`elaunch://NUMBER/...`: the files of a checkpoint that this process is writing or reading, for fsspec."""

import errno
import itertools
import os
import posixpath
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import fsspec

from elaunch.checkpoint.records import CheckpointError

PROTOCOL = "elaunch"


class Mounted(Protocol):
    """Files by name. A folder exists while a file is in it, or if it is among `folders`."""

    uncommitted: list[str]

    def sizes(self) -> dict[str, int]: ...

    def folders(self) -> set[str]: ...

    def make_folder(self, name: str) -> None: ...

    def remove_folder(self, name: str) -> None: ...

    def open(self, name: str, mode: str) -> Any: ...

    def rename(self, name: str, new_name: str) -> None: ...

    def remove(self, name: str) -> None: ...


class ReadOnlyFiles:
    def __init__(self, sizes: dict[str, int], folders: set[str], open_file: Callable[[str], Any]) -> None:
        self._sizes, self._folders, self._open_file = sizes, folders, open_file
        self.uncommitted: list[str] = []

    def folders(self) -> set[str]:
        return self._folders

    def make_folder(self, name: str) -> NoReturn:
        self.remove(name)

    def remove_folder(self, name: str) -> NoReturn:
        self.remove(name)

    def sizes(self) -> dict[str, int]:
        return self._sizes

    def open(self, name: str, mode: str) -> Any:
        if mode != "rb":
            self.remove(name)
        if name not in self._sizes:
            raise _not_found(name)
        return self._open_file(name)

    def rename(self, name: str, new_name: str) -> NoReturn:
        self.remove(name)

    def remove(self, name: str) -> NoReturn:
        raise PermissionError(errno.EROFS, "a saved checkpoint cannot be changed", name)


_mounts: dict[str, Mounted] = {}
_numbers = itertools.count(1)


def mount(files: Mounted) -> str:
    _mounts[number := str(next(_numbers))] = files
    return f"{PROTOCOL}://{number}"


def unmount(url: str) -> None:
    _mounts.pop(url.removeprefix(f"{PROTOCOL}://"), None)


def _unmount_writable() -> None:
    """Refuse a forked child's writes, which would stay in its own memory and miss the checkpoint."""
    for number in [number for number, files in _mounts.items() if not isinstance(files, ReadOnlyFiles)]:
        del _mounts[number]


os.register_at_fork(after_in_child=_unmount_writable)


class CheckpointFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    protocol = PROTOCOL

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **_: Any) -> Any:
        files, name = self._find(path)
        if "x" in mode and self.exists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        if autocommit or "r" in mode:
            return files.open(name, mode)
        # A transaction writes under another name, and then calls commit() or discard() on each of its files.
        file = files.open(draft := f".draft-{os.urandom(8).hex()}", "wb")
        if "a" in mode and self.exists(path):
            file.write(self.cat_file(path))

        def end(finish: Callable[[str], None]) -> None:
            if not file.closed:
                file.close()
            finish(draft)
            files.uncommitted.remove(name)

        files.uncommitted.append(name)
        file.commit = lambda: end(lambda draft: files.rename(draft, name))
        file.discard = lambda: end(files.remove)
        return file

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if not self.isdir(path):
            files, name = self._find(path)
            files.make_folder(name)

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        self.makedirs(path)

    def rmdir(self, path: str) -> None:
        files, name = self._find(path)
        if name:
            files.remove_folder(name)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        (files, name), path = self._find(path), self._strip_protocol(path)
        sizes = files.sizes()
        if name in sizes:
            return {"name": path, "size": sizes[name], "type": "file"}
        if not name or any(f"{each}/".startswith(name + "/") for each in (*sizes, *files.folders())):
            return {"name": path, "size": 0, "type": "directory"}
        raise _not_found(path)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        (files, name), path = self._find(path), self._strip_protocol(path)
        entries, prefix = {}, name and name + "/"
        for each, size in (files.sizes() | {f"{folder}/": 0 for folder in files.folders()}).items():
            if each.startswith(prefix) and each != prefix:
                child, deeper, _rest = each.removeprefix(prefix).partition("/")
                kind = {"size": 0, "type": "directory"} if deeper else {"size": size, "type": "file"}
                entries[child] = {"name": f"{path}/{child}", **kind}
        listed = list(entries.values()) if entries or self.isdir(path) else [self.info(path)]
        return listed if detail else [entry["name"] for entry in listed]

    def mv(self, path1: str, path2: str, **_: Any) -> None:
        (files, old), (others, new) = self._find(path1), self._find(path2)
        if files is not others:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), path2)
        if self.isfile(path1) and (path2.endswith("/") or self.isdir(path2)):
            new = posixpath.join(new, posixpath.basename(old))
        names = [name for name in files.sizes() if name == old or name.startswith(old + "/")]
        folders = [name for name in files.folders() if f"{name}/".startswith(old + "/")]
        if not names and not folders:
            raise _not_found(path1)
        for name in names:
            files.rename(name, new + name.removeprefix(old))
        for name in sorted(folders, reverse=True) if old != new else ():
            files.make_folder(new + name.removeprefix(old))
            files.remove_folder(name)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        if self.isfile(path1):
            self.pipe_file(path2, self.cat_file(path1))
        elif self.isdir(path1):
            self.makedirs(path2)

    def rm_file(self, path: str) -> None:
        files, name = self._find(path)
        if self.isdir(path):
            self.rmdir(path)
        else:
            files.remove(name)

    def _find(self, path: str) -> tuple[Mounted, str]:
        number, _, name = posixpath.normpath(self._strip_protocol(path)).partition("/")
        if number not in _mounts:
            raise CheckpointError(
                f"{PROTOCOL}://{number} is not open in this process. Use files.url only inside its `with` block, "
                "and give other processes files.path."
            )
        return _mounts[number], name


def _not_found(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


fsspec.register_implementation(PROTOCOL, CheckpointFileSystem, clobber=True)
