"""Notices the files and folders that Python code reads, looks for, lists or changes."""

from __future__ import annotations

import os
import posix
import sys
from _operator import is_
from _stat import S_ISREG

from ..hints import Any, Callable, CodeType
from ..interception import Patches, is_ours
from ..process import surroundings
from . import named_files
from .file_stamps import CONTENTS, KIND, FileStamps
from .named_files import KERNEL_FOLDERS, has_kind

_SHARED_MEMORY = "/dev/shm/"
# These search `sys.path`, whose folders `Freshness` watches for what matters to them.
_FINDERS = ("importlib.metadata", "importlib_metadata", "pkg_resources", "pkgutil", "zipimport")
_IMPORT_SYSTEM = "<frozen importlib._bootstrap_external>"
_PATH_MODULES = ("posixpath", "genericpath")  # They make up `os.path`, which our own code calls too.
_LISTINGS = ("os.listdir", "os.scandir")
_CHANGES = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.rename": 2, "os.symlink": 2, "os.link": 2}
_PROGRAMS = ("subprocess.Popen", "os.system", "os.posix_spawn")
# Each of these leaves nothing of what was at the paths in this many of its first arguments.
_RESETS = {
    "os.remove": 1,
    "os.rmdir": 1,
    "os.rename": 2,
    "os.truncate": 1,
    "shutil.rmtree": 1,
    "tempfile.mkdtemp": 1,
}
_CLEARING_PROGRAMS = frozenset(["rm", "rmdir", "unlink", "mv", "truncate", "-delete", "--delete"])
_EVENTS = frozenset(["open", "exec", "sqlite3.connect", *_LISTINGS, *_CHANGES, *_RESETS, *_PROGRAMS])


class FileProbes:
    """Stamps the files that code uses. Calls `on_write(path)` before a write, and `on_program()` before a program."""

    def __init__(
        self,
        stamps: FileStamps,
        on_write: Callable[[str], None] = lambda _: None,
        on_program: Callable[[], None] = lambda: None,
    ) -> None:
        self._stamps, self._on_write, self._on_program = stamps, on_write, on_program
        self._changed: dict[str, int] = {}  # each with the aspect that the change has set
        self.module = ""  # the one that a template began to import last
        self._first_lookers: dict[str, str] = {}
        self._codes: dict[str, CodeType] = {}  # the modules that have run, by file
        self._looked_up: set[str] = set()
        self._missed: set[str] = set()  # The user's code has looked for these in vain.
        self._made_anew: set[str] = set()
        self._logs: set[str] = set()
        self._patches = Patches()
        self._hook: Any = None

    def install(self) -> None:
        if self._hook is None:
            self._hook = type("AuditHook", (), {})
            self._hook.__call__ = self._audit
            sys.addaudithook(self._hook())
        self._hook.__call__ = self._audit
        for name in ("stat", "lstat", "access", "readlink"):  # these raise no audit event
            self._patches.wrap(os, name, self._look_up)
        for name in ("lseek", "ftruncate"):
            self._patches.wrap(os, name, self._use_offset)

    def remove(self) -> None:
        """Stops watching, and records what the code has changed as it is now."""
        if self._hook:
            self._hook.__call__ = is_  # an audit hook cannot be removed, and this one does next to nothing
        self._patches.remove()
        self._made_anew |= self._missed & self._changed.keys()
        while self._changed:
            self._stamps.note_written(*self._changed.popitem())

    def note_made_anew(self) -> None:
        """Records all that is at the paths which the code has cleared, or has made after it found them missing.

        A new process would clear them again, or take another branch. Call this after `remove`.
        """
        tops, self._made_anew = self._made_anew, set()
        for top in filter(None, tops):
            self._stamps.note_written(top, CONTENTS)
            for parent, folders, files in os.walk(top):
                for name in folders + files:
                    self._stamps.note(f"{parent}/{name}", CONTENTS)

    def note_logs(self) -> None:
        """Records what the logs hold, for code that may depend on that. Call this after `remove`."""
        while self._logs:
            self._stamps.note_written(self._logs.pop(), CONTENTS)

    def note_native_reads(self, values: list[object]) -> None:
        """Records the files that C code may have read for the modules that have run, or from paths in `values`."""
        search, codes, self._codes = named_files.NamedFiles(), self._codes, {}
        modules = [vars(module) for module in list(sys.modules.values()) if type(module) is type(sys)]
        namespaces = {str(namespace.get("__file__")): namespace for namespace in modules}
        here = _absolute(".") or "/"
        found = named_files.held_files()
        own = [text for value in values for text in named_files.strings(value, depth=3)]
        for path, code in codes.items():
            is_own = not surroundings.is_installed(path)
            texts = [
                *named_files.constants(code, with_words=is_own),
                *named_files.strings(namespaces.get(path), depth=3 if is_own else 1),
            ]
            if is_own:
                own += [*texts, os.path.dirname(path)]
            else:
                found |= search.find(texts, [here, os.path.dirname(path)], by_extension=False)
        found |= search.find(own, [here], by_extension=True)
        found |= set(filter(search.may_have_been_read, self._looked_up))
        for path in found - self._changed.keys():
            self._note(path, CONTENTS)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or not (caller := sys._getframe().f_back):
            return
        if event == "exec":
            self._note_code(arguments[0])
        if is_ours(caller) and caller.f_code.co_name != "_open":  # that one stands in for `os.open`
            return
        is_import_system = caller.f_code.co_filename == _IMPORT_SYSTEM
        if event in _RESETS and not is_import_system and not _has_folder_descriptor(event, arguments):
            self._made_anew.update(map(_absolute, arguments[: _RESETS[event]]))
        if event == "exec":  # a settings file may be Python that is run without an import
            path = getattr(arguments[0], "co_filename", "<")
            if not path.startswith("<") and not surroundings.is_installed(path):
                self._note(path, CONTENTS)
        elif is_import_system:
            reads_package_data = event == "open" and caller.f_code.co_name == "get_data"
            if reads_package_data and not str(arguments[0]).endswith((".py", ".pyc")):
                self._note(arguments[0], CONTENTS)
        elif event == "open":
            self._note_open(arguments[0], arguments[2])
        elif event == "sqlite3.connect":
            name = _absolute(
                arguments[0].replace("file:", "", 1) if type(arguments[0]) is str else arguments[0]
            )
            for suffix in ("", "-wal"):
                self._note(name and name.partition("?")[0] + suffix, CONTENTS)
        elif event in _LISTINGS:
            if not str(caller.f_globals.get("__name__")).startswith(_FINDERS):
                self._note(arguments[0] or ".", CONTENTS)
        elif event in _CHANGES:
            for path in filter(None, map(_absolute, arguments[: _CHANGES[event]])):
                self._changed.setdefault(path, KIND)
        elif event in _PROGRAMS:
            line = " ".join(named_files.strings(arguments[:2], depth=2))
            self._looked_up.update(_absolute(word.rpartition("=")[2].strip("'\"<;")) for word in line.split())
            self._note_clearing(line)
            self._on_program()

    def _note_clearing(self, line: str) -> None:
        """Records the paths that a command line gives to a program such as `rm`."""
        for command in line.translate(dict.fromkeys(b";&|", "\n")).splitlines():
            words = [word.strip("'\"") for word in command.split()]
            if not _CLEARING_PROGRAMS.isdisjoint(map(os.path.basename, words)):
                for word in words:
                    if "*" in word:
                        if folder := _absolute(os.path.dirname(word.partition("*")[0]) or "."):
                            self._changed[folder] = CONTENTS
                    elif word.strip("./"):
                        self._made_anew.add(_absolute(word))

    def _note_code(self, code: Any) -> None:
        path = getattr(code, "co_filename", "<")
        if not path.startswith("<") and not surroundings.is_standard(path):
            self._codes.setdefault(path, code)

    def _note_open(self, name: object, flags: int) -> None:
        if flags & os.O_ACCMODE == os.O_RDONLY:
            self._note(name, KIND if flags & os.O_DIRECTORY else CONTENTS)
        elif flags & os.O_TMPFILE != os.O_TMPFILE and (path := _absolute(name)):
            self._changed[path] = max(
                KIND if only_appends(flags) else CONTENTS, self._changed.get(path, KIND)
            )
            if only_appends(flags):
                self._logs.add(path)
            self._on_write(path)

    def _look_up(self, call: Any, *arguments: Any, **options: Any) -> Any:
        caller = asker = sys._getframe(2)
        while asker.f_back and asker.f_globals.get("__name__") in _PATH_MODULES:
            asker = asker.f_back
        if arguments and options.get("dir_fd") is None and not is_ours(asker):
            path = _absolute(arguments[0])
            asks_for_more = call is posix.stat and _wants_size_or_time(caller) and has_kind(path, S_ISREG)
            self._note(arguments[0], CONTENTS if asks_for_more else KIND)
            self._looked_up.add(path)
            is_missing = asker.f_code.co_name != "makedirs" and not has_kind(path, bool)
            if is_missing and not surroundings.is_called_by_a_library(asker):
                self._missed.add(path)
        return call(*arguments, **options)

    def _use_offset(self, call: Any, fd: int, *arguments: Any) -> Any:
        result = call(fd, *arguments)
        if self._logs:
            real = posix.readlink(f"/proc/self/fd/{fd}")
            self._changed.update((log, CONTENTS) for log in list(self._logs) if os.path.realpath(log) == real)
        return result

    def _note(self, name: object, aspect: int) -> None:
        if path := _absolute(name):
            # A module that waits for a file to appear goes by its last look.
            is_polling = aspect == KIND and self._first_lookers.setdefault(path, self.module) == self.module
            self._stamps.note(path, aspect, again=is_polling and bool(self.module))


def only_appends(flags: int) -> bool:
    """Returns whether a file with these flags is a log. In mode "a+", the code may have read it too."""
    return flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY | os.O_APPEND


def _has_folder_descriptor(event: str, arguments: tuple[Any, ...]) -> bool:
    """Recognises the calls within `shutil.rmtree`, whose names are not relative to the working directory."""
    return event in ("os.remove", "os.rmdir") and arguments[1] >= 0


def _wants_size_or_time(caller: Any) -> bool:
    # The standard library calls `stat` mostly to learn whether a path exists, and of which kind it is.
    if caller.f_code.co_name == "stat" and caller.f_back:  # pathlib's
        caller = caller.f_back
    return caller.f_code.co_name.startswith("get") or not surroundings.is_standard(caller.f_code.co_filename)


def _absolute(name: Any) -> str:
    """Returns nothing for a descriptor, and for the kernel's files and the worker's own, which always change."""
    try:
        path = os.fsdecode(name)
        if not path.startswith("/"):
            path = os.path.join(os.getcwd(), path)
    except (TypeError, OSError):
        return ""
    if "//" in path or "/." in path or path.endswith("/"):
        path = "/" + "/".join(part for part in path.split("/") if part not in ("", "."))
    is_the_kernels = (path + "/").startswith(KERNEL_FOLDERS) and not path.startswith(_SHARED_MEMORY)
    return "" if is_the_kernels or surroundings.is_in_worker_folder(path) else path
