"""Runs a script or module as `python` would, and leaves the agent a record of how it ended.

Usage: python start.py (SCRIPT | -m MODULE) [ARGUMENT...]
       python start.py --template, with the agent's socket on descriptor 3

It may run under another interpreter (3.7 or later) that lacks elaunch, and the script's folder may shadow any
module. So it stands alone, and imports only what is built in or loaded already.
"""

from __future__ import annotations

import _thread
import builtins
import faulthandler
import marshal
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any

STACK_SIGNAL, UNWINDING_SIGNAL = 41, 42
_SIGNALS = __import__("_signal")
_FAILING_SIGNAL = _SIGNALS.SIGURG
_ATTEMPTS = 5
_FILE = __file__
_LOADERS = sys.modules["_frozen_importlib_external"]
_MODULE = sys.modules[__name__]  # keeps our globals alive once the script is __main__

_pid, _folder, _logs_faults = 0, "", False
_journal: Any = None  # restart_from_here() looks for it here
_store_hook: Any = None


def watch_for_faults(folder: str) -> None:
    global _pid, _folder, _logs_faults
    _pid, _folder = os.getpid(), folder

    def appender(name: str) -> int:
        return os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    if not faulthandler.is_enabled() or _logs_faults:
        faulthandler.enable(appender("fault"))
        _logs_faults = True

    def record_unwinding(*_: object) -> None:
        error, trace = sys.exc_info()[1:]
        _record(error or SystemExit(0), trace, os.path.join(folder, "unwinding"))

    if os.environ.get("WORLD_SIZE", "1") != "1":
        recorder = _load("flight_recorder").attach(folder)
        if _journal:
            _journal.on_reveal = recorder.note_modules
    _SIGNALS.signal(UNWINDING_SIGNAL, record_unwinding)
    if _SIGNALS.getsignal(STACK_SIGNAL) != _SIGNALS.SIG_IGN:
        # The teardown puts this back, so a late request does not kill a worker that is finishing its files.
        _SIGNALS.signal(STACK_SIGNAL, _SIGNALS.SIG_IGN)
    faulthandler.register(STACK_SIGNAL, appender("stacks"))  # last: the agent takes it as a sign of both


def begin_again(assignment: dict[str, Any]) -> None:
    """Sets up a worker that has been forked at restart_from_here() for its own round."""
    if _store_hook:
        _store_hook.note_round(assignment["variables"])
    watch_for_faults(assignment["folder"])


def prepare_main(argv: list[str]) -> None:
    """Sets up `__main__`, `sys.argv` and `sys.path`. A template does so before it imports, as modules keep them."""
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__dict__.update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    _set_arguments(argv)
    path = argv[0] if os.path.isabs(argv[0]) else os.path.join(os.getcwd(), argv[0])
    if argv[0] == "-m":
        _put_first_on_path(os.getcwd())
    elif not path.endswith(".py") and __import__("pkgutil").get_importer(path):  # a folder or a zip file
        sys.path.insert(0, path)
    else:
        _put_first_on_path(os.path.dirname(os.path.realpath(path)))
        loader = _LOADERS.SourceFileLoader("__main__", path)
        main.__dict__.update(__file__=path, __cached__=None, __loader__=loader)


def run_main(argv: list[str]) -> None:
    """Returns or raises as the script does, so that the interpreter ends in its usual way."""
    _set_arguments(argv)
    status = 0
    try:
        _execute(argv, sys.modules["__main__"].__dict__)
    except BaseException as error:
        try:
            status = _note_end(error)
        except (
            Exception
        ):  # The handler of a signal that came as the script ended has raised at our first call.
            status = _note_end(error)
        raise
    finally:
        __import__("atexit").register(id, _AfterExitHandlers(status))


def _note_end(error: BaseException) -> int:
    """Tells the agent what the script has raised, and returns the exit status."""
    trace, status = _without_our_frames(error.__traceback__), 0
    if os.getpid() == _pid:  # a forked child of the script ends here too
        status = _record(error, trace, os.path.join(_folder, "crash"))
        if status:
            os.kill(os.getppid(), _FAILING_SIGNAL)  # so that the other workers stop while this one does
            try:  # noqa: SIM105 - contextlib is slow to import
                _thread.start_new_thread(_exit_anyway, (status,))
            except RuntimeError:  # `ulimit -u` is used up
                pass
    if not isinstance(error, SystemExit):
        _show_later(trace)
    return status


def _set_arguments(argv: list[str]) -> None:
    wanted = ["-m", *argv[2:]] if argv[0] == "-m" else argv
    if sys.argv != wanted:  # or a warm worker would take it for a change that the script has made
        sys.argv[:] = wanted
    if hasattr(sys, "orig_argv"):
        options = ["-u"] if "-u" in sys.orig_argv[:2] else []
        sys.orig_argv[:] = [sys.executable, *options, *argv]


def _execute(argv: list[str], namespace: dict[str, Any]) -> None:
    path = namespace.get("__file__")
    if argv[0] == "-m":
        __import__("runpy")._run_module_as_main(argv[1])
    elif path is None:
        __import__("runpy")._run_module_as_main("__main__", alter_argv=False)
    else:
        with open(path, "rb") as file:
            source = file.read()
        # Python takes a script for compiled if its name, or the first half of the magic number, says so.
        if path.endswith(".pyc") or source[:2] == _LOADERS.MAGIC_NUMBER[:2]:
            namespace["__loader__"] = _LOADERS.SourcelessFileLoader("__main__", path)
            code = _load_compiled(source)
        else:
            code = compile(source, path, "exec", dont_inherit=True)
        exec(code, namespace)


def _load_compiled(data: bytes) -> Any:
    """Returns a .pyc file's code, or raises the error that Python does. Another version's code could crash this one."""
    if data[:4] != _LOADERS.MAGIC_NUMBER:
        raise RuntimeError("Bad magic number in .pyc file")
    try:
        code = marshal.loads(data[16:])
    except (EOFError, ValueError, TypeError):
        code = None
    if not isinstance(code, type(_load_compiled.__code__)):
        raise RuntimeError("Bad code object in .pyc file")
    return code


def _borrow(name: str) -> Any:
    """Imports a module of elaunch.worker.template, and forgets what it imported, so the script's own modules win."""
    known = set(sys.modules)
    here = os.path.dirname(_FILE)
    for package, folder in (("_elaunch", os.path.dirname(here)), ("_elaunch.worker", here)):
        sys.modules[package] = type(sys)(package)  # empty, since the real ones need a newer Python
        sys.modules[package].__path__ = [folder]
    module = __import__(f"_elaunch.worker.template.{name}", fromlist=["__name__"])
    for added in set(sys.modules) - known:
        if added.startswith("_elaunch") or not added.startswith("_"):  # C modules may not load twice
            del sys.modules[added]
    return module


def _load(name: str) -> Any:
    """Loads a stand-alone module from beside this one, and keeps it out of `sys.modules`."""
    module, path = type(sys)(name), os.path.join(os.path.dirname(_FILE), name + ".py")
    _LOADERS.SourceFileLoader(name, path).exec_module(module)
    return module


def _put_first_on_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_frame.f_code.co_filename == _FILE:
        trace = trace.tb_next
    return trace


def _show_later(trace: TracebackType | None) -> None:
    """Hides our frames from `sys.excepthook`. The interpreter prints the exception and picks the exit status."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook, sys.last_traceback = hook, trace
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = show


class _AfterExitHandlers:
    """Runs just before Python's teardown, which frees the exit handlers' arguments once it has run them all."""

    __module__ = "bootstrap"  # by which the search for other finalisers knows it

    def __init__(self, status: int) -> None:
        self._status = status

    def __del__(self) -> None:
        global _journal
        _SIGNALS.signal(UNWINDING_SIGNAL, _SIGNALS.SIG_IGN)  # The teardown would make it fatal.
        journal, _journal = _journal, None
        has_failed = self._status > 0 and os.getpid() == _pid
        is_released = has_failed and journal and journal.ending.hurry(_folder, self._status)
        if journal:
            journal.close()
            __import__("gc").unfreeze()  # the teardown would pass over what was frozen before a fork
        if has_failed and not is_released:
            _load("teardown").flush_files()  # the teardown misses those that a daemon thread can reach


def _exit_anyway(status: int) -> None:
    """Ends a crashed worker after a time-out, since an endless thread or exit handler would hold up the whole job."""
    timeout_s, mark = (
        float(os.environ.get("ELAUNCH_EXIT_TIMEOUT", 30)),
        os.path.join(_folder, "still-writing"),
    )
    while True:
        time.sleep(timeout_s)
        try:
            os.unlink(mark)
        except OSError:
            os._exit(status if status > 0 else 128 - status)


def _cut(part: str) -> str:
    """Shortens a huge message, which would push the rest of the traceback out of what the agent keeps."""
    return part if len(part) <= 2000 else f"{part[:1500]} [... {len(part):,} characters in all] {part[-400:]}"


def _record(error: BaseException, trace: TracebackType | None, path: str) -> int:
    """Writes the crash record, and returns the exit status."""
    # Shutting down can take seconds, and peers may crash and exit first. The time here says who was first.
    failed_at, status = time.time(), 1
    if isinstance(error, SystemExit):
        status = 0 if error.code is None else error.code & 0xFF if isinstance(error.code, int) else 1
    elif type(error) is KeyboardInterrupt:  # Python then ends itself with SIGINT
        status = -2

    def write() -> None:
        with open(path + ".partial", "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write("\n".join([repr(failed_at), str(status), *_describe(error, trace)]))
        os.rename(file.name, path)

    if "multiprocessing.process" in sys.modules and not isinstance(error, SystemExit):
        _attempt(lambda: _load("children").record_killed(error, os.path.dirname(path)))
    _attempt(write)
    return status


def _attempt(work: Callable[[], object]) -> None:
    """Tries a few times, since a signal handler can raise at any line. torch's does when a loader's child dies."""
    for _ in range(_ATTEMPTS):
        try:
            work()
            return
        except Exception:
            pass  # the script's own error matters more, and the agent falls back on stderr


def _describe(error: BaseException, trace: TracebackType | None) -> tuple[str, str]:
    """Returns a line about the error, and its traceback."""
    summary = detail = ""
    if not isinstance(error, SystemExit):
        import traceback

        lines = traceback.format_exception_only(type(error), error)
        summary = lines[-1 if isinstance(error, SyntaxError) else 0][:1000]
        detail = "".join(map(_cut, traceback.format_exception(type(error), error, trace)))
    elif type(error.__context__).__module__ == "runpy":
        summary = f"cannot be run: {error.__context__}"
    return summary.strip().partition("\n")[0], detail


if __name__ == "__main__":
    if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(_FILE)):
        del sys.path[0]
    arguments = sys.argv[1:]
    if arguments == ["--template"]:
        arguments, _journal, _store_hook = _borrow("server").serve(prepare_main)
    else:
        if sys.version_info >= (3, 8):  # noqa: UP036
            _store_hook = _borrow("store_hook").StoreHook()
        wanted = os.path.exists(os.path.join(os.environ["ELAUNCH_WORKER_DIR"], "imports"))
        module = _borrow("learning.journal") if wanted and sys.version_info >= (3, 8) else None
        prepare_main(arguments)
        if module:
            _journal = module.Journal(os.environ["ELAUNCH_WORKER_DIR"])
    watch_for_faults(os.environ["ELAUNCH_WORKER_DIR"])
    if _store_hook:
        _store_hook.pass_on()
    if _journal:
        _journal.note_main()  # last, since variables that are read from now on count as the script's
    run_main(arguments)
