"""Finds the modules whose import looks at something that the script had changed, and the template has not."""

from __future__ import annotations

import sys
from opcode import opmap

from ..hints import Any, Callable, Changes, Path
from ..interception import is_ours
from ..learning import preconditions
from ..learning.change_keys import MODULE, SIGNALS, STATE, names_under
from ..process import shared_state
from ..process.shared_state import Part, SharedState
from .lookup_probes import LookupProbes

_IMPORT_NAME = opmap["IMPORT_NAME"]
# This module makes the world's group a default argument. In a template that is None, which means the same group.
# Every optimizer imports it through torch._dynamo, mostly after init_process_group.
_HARMLESS = ("torch.distributed.nn.functional", "torch.distributed.distributed_c10d._world._default_pg")


class ImportConflicts:
    """Calls `report(reason)` from within such an import. `written` is what the template's own imports changed."""

    def __init__(
        self, state: SharedState, written: set[tuple[Part, str]], report: Callable[[str], None]
    ) -> None:
        self.probes = LookupProbes()
        self._state, self._written, self._report = state, written, report

    def watch(self, changes: Changes, cold: list[str]) -> None:
        """Puts probes on all that has changed. `cold` are packages that a worker has by now, and we have not."""
        wanted: dict[Part, dict[str, Callable[[], None]]] = {}
        for name, fingerprint in names_under(STATE, changes).items():
            path = tuple(name.split("\t"))
            for part, attribute in self._ways_to(path, fingerprint):
                wanted.setdefault(part, {})[attribute] = self._notice(describe(path))
        if changes.get(SIGNALS, same := preconditions.signals_fingerprint()) != same:
            notice = self._notice("the signal handlers")
            wanted[self._state.parts["_signal",]] = {"signal": notice, "getsignal": notice}
        for part, notices in wanted.items():
            self.probes.add(part.items, part.owner, notices)
        if any(part.path[0] == "logging" for part in wanted):
            sys.modules["logging"].root.manager._clear_cache()
        modules = {name: self._notice_of_module(name) for name in cold}
        for name in names_under(MODULE, changes):
            modules[name] = self._notice(f"the module {name}")
        if modules:
            self.probes.add(sys.modules, None, modules)

    def _ways_to(self, path: Path, fingerprint: bytes | None) -> list[tuple[Part, str]]:
        """Returns the attributes through which a module would reach it, or none if it is as it was in the worker."""
        state = self._state
        if _is_of_a_logger(path) and path[:2] not in state.parts and "logging" in sys.modules:
            sys.modules["logging"].getLogger(path[1])
            state.add_new_loggers()
        holder, container = state.parts.get(path[:-1]), state.parts.get(path)
        ways = [(holder, path[-1])] if holder and holder.owner is not None else []
        keys = [(holder, path[-1])]
        if container and container.owner is None:
            ways += container.holders
            keys.append((container, ""))
        is_written = any(key in self._written for key in keys)
        return [] if is_written and shared_state.fingerprint(state.value_at(path)) == fingerprint else ways

    def _notice(self, used: str) -> Callable[[], None]:
        def notice() -> None:
            frame = sys._getframe(2)
            if not _is_our_own_lookup(frame) and (_module_that_runs(frame), used) != _HARMLESS:
                self._report(f"uses {used}, which has been changed by then,")

        return notice

    def _notice_of_module(self, name: str) -> Callable[[], None]:
        """Returns a callback that ignores imports, which are dealt with elsewhere, and searches by importlib."""

        def notice() -> None:
            frame = sys._getframe(2)
            is_import = frame.f_code.co_code[frame.f_lasti] == _IMPORT_NAME
            if not (is_import or is_ours(frame) or "importlib" in frame.f_code.co_filename):
                self._report(f"looks for {name} in sys.modules")

        return notice


def _is_of_a_logger(path: Path) -> bool:
    return path[0] == "logging" and len(path) == 3


def describe(path: Path) -> str:
    if _is_of_a_logger(path):
        return f"the {path[2]} of the logger {path[1]}"
    return ".".join(path)


def _is_our_own_lookup(frame: Any) -> bool:
    # The recorder's stand-in for `__import__` looks modules up for whoever called it.
    return is_ours(frame) and frame.f_code.co_name != "_import"


def _module_that_runs(frame: Any) -> str:
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
