"""Notes, as a template imports, which modules each module imports and what it does outside itself."""

from __future__ import annotations

import builtins
import os
import sys

from .... import linux
from ..hints import Any, Callable
from ..interception import MACHINERY, Patches, as_import_machinery, is_ours
from ..process import settings, shared_state, surroundings
from ..process.shared_state import Change, Part, SharedState
from ..process.surroundings import FOLDER
from . import effects
from .hidden_modules import HiddenModules, PreloadedModule, Step
from .lookup_probes import ProbeKey

_STREAMS = (sys.stdout, sys.stderr)


class ImportRecorder:
    """Fills `hidden`, and calls `report(reason)` if the module that is being imported cannot be replayed."""

    def __init__(self, hidden: HiddenModules, state: SharedState, report: Callable[[str], None]) -> None:
        self.stack: list[PreloadedModule] = []
        # What imports have changed: each part, with the attribute if it has those.
        self.written: set[tuple[Part, str]] = set()
        self.own_variables: dict[bytes, bytes | None] = {}
        self.missed: set[str] = set()  # modules that were asked for, and are not there
        self._hidden, self._state, self._report = hidden, state, report
        self.sets_signal_handlers = False
        self._exit_handlers: list[tuple[Any, effects.Call]] = []
        self._imported: list[set[str]] = []  # by each module on the stack

    def install(self, patches: Patches) -> None:
        self._patches, self._known = patches, set(sys.modules)
        for fd in (1, 2):
            os.dup2(output := linux.memfd_create("output"), fd)
            os.close(output)
        self._printed = {1: 0, 2: 0}
        self._patches.wrap(builtins, "__import__", self._import)
        self._patches.wrap(sys.modules["_frozen_importlib"], "_gcd_import", self._import_by_name)
        self._watch_standard_modules()

    def begin_step(self, step: Step) -> None:
        """Begins an outermost import. The surroundings and settings must be those in which the script does it."""
        self._step, self._loaded = step, []  # type: ignore[var-annotated]
        self._surroundings, self._signals = surroundings.snapshot(), settings.signal_handlers()
        self._state.changes(common_only=True, save=True)

    def end_step(self) -> None:
        step = self._step
        self._state.changes(common_only=True, save=True)  # the probes for look-ups have just left
        changed = {
            name: new for name, new in settings.current().items() if step.settings.get(name, new) != new
        }
        step.effects.append(effects.Call(settings.restore, changed))
        if loggers := self._state.add_new_loggers():
            step.effects.append(effects.Call(effects.enable_loggers, loggers))
        self._keep(step.effects, self._state.changes(save=True))
        if (signals := effects.SetSignalHandlers(self._signals, settings.signal_handlers())).new:
            step.effects.append(signals)
            self.sets_signal_handlers = True
            self._hidden.history.append(signals)
        self._state.add_modules(self._loaded)

    def begin_module(self, spec: Any) -> None:
        self._note_effects()
        self._note_import(spec.name)
        place = surroundings.place_of(spec)
        is_package = not surroundings.is_standard(place)
        self.stack.append(
            PreloadedModule(spec.name, self._step, self._surroundings, is_package, place.endswith(".so"))
        )
        self._imported.append(set())
        self._known.add(spec.name)
        self._note_import(spec.name.rpartition(".")[0])

    def end_module(self, loaded: bool) -> None:
        self._note_effects()
        record = self.stack.pop()
        self._imported.pop()
        if not loaded:  # what it did until it failed stays done
            self._known.discard(record.name)
            if self.stack:
                self.stack[-1].absorb(record)
            return
        if inner := self._hidden.records.get(record.name):  # cv2 loads its C module under its own name
            record.absorb(inner)
            record.is_native |= inner.is_native
        self._hidden.records[record.name] = record
        if not self.stack:
            self._hidden.outermost.append(record.name)
        self._loaded += (record.name, *record.aliases)
        self._state.add_common(record.name)
        self._watch_standard_modules()
        self._bind_to_parent(record)

    def note_effect(self, effect: Any) -> None:
        self.stack[-1].events.append(effect)

    def _bind_to_parent(self, record: PreloadedModule) -> None:
        """Records that a submodule becomes its package's attribute, unless the package's own import loads it."""
        parent, _, name = record.name.rpartition(".")
        module = sys.modules.get(parent)
        if issubclass(type(module), type(sys)) and all(importer.name != parent for importer in self.stack):
            namespace = shared_state.globals_of(module)
            if name not in namespace:
                record.events.append(
                    bind := effects.BindSubmodule(namespace, name, sys.modules.get(record.name))
                )
                self._hidden.history.append(bind)

    def _keep(self, events: list[Any], changes: list[Change]) -> None:
        events += changes
        self._hidden.history += changes
        for change in changes:
            names = [name for name, _, _ in change.entries] if change.part.owner is not None else [""]
            self.written.update((change.part, name) for name in names)

    def _note_effects(self) -> None:
        """Records all that has happened since the last call as done by the module on top of the stack."""
        if not self.stack:
            return
        record, now = self.stack[-1], surroundings.snapshot()
        if now != self._surroundings:
            if now[FOLDER] != self._surroundings[FOLDER]:
                self._report("changes the working directory")
            else:
                record.events.append(effect := effects.SetSurroundings(self._surroundings, now))
                self.own_variables.update(effect.variables)
            self._surroundings = now
        self._keep(record.events, self._state.changes(common_only=True, save=True))
        self._note_output()
        if len(sys.modules) != len(self._known) or next(reversed(sys.modules)) not in self._known:
            now_known = set(sys.modules)
            # A module written in C may enter sys.modules only after its own imports.
            added = now_known - self._known - {importer.name for importer in self.stack}
            record.aliases += [name for name in added if type(name) is not ProbeKey]
            self._known = now_known
            for name in filter(_is_lazy, added):
                self._report(f"leaves {name} to be loaded at its first use")

    def _note_output(self) -> None:
        for fd, stream in zip((1, 2), _STREAMS):
            try:
                stream.flush()
            except ValueError:
                self._report("detaches or closes a standard stream")
            if (size := os.fstat(fd).st_size) > (start := self._printed[fd]):
                self._printed[fd] = size
                self.note_effect(effects.Call(effects.print_again, fd, os.pread(fd, size - start, start)))

    def _note_import(self, name: str) -> None:
        if name and self.stack and name not in self._imported[-1]:
            self._imported[-1].add(name)
            self.stack[-1].events.append(name)

    @as_import_machinery
    def _import(
        self,
        call: Any,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> Any:
        try:
            module = call(name, globals, locals, fromlist, level)
        except ModuleNotFoundError:
            self.missed.add(name.partition(".")[0])
            raise
        if level:
            name = MACHINERY["_resolve_name"](name, MACHINERY["_calc___package__"](globals), level)
        self._note_import(name)
        for item in fromlist or ():
            for child in getattr(module, "__all__", ()) if item == "*" else (item,):
                if f"{name}.{child}" in self._hidden.records:
                    self._note_import(f"{name}.{child}")
        return module

    @as_import_machinery
    def _import_by_name(self, call: Any, name: str, package: str | None = None, level: int = 0) -> Any:
        module = call(name, package, level)
        self._note_import(MACHINERY["_resolve_name"](name, package, level) if level else name)
        return module

    def _register(self, call: Any, handler: Any, /, *arguments: Any, **options: Any) -> Any:
        """Postpones an exit handler, unless the standard library registers it once for whoever comes first."""
        if not self.stack or getattr(handler, "__module__", "") in ("weakref", "multiprocessing.util"):
            return call(handler, *arguments, **options)
        self.note_effect(effect := effects.Call(call, handler, *arguments, **options))
        self._exit_handlers.append((handler, effect))
        return handler

    def _unregister(self, call: Any, handler: Any) -> None:
        call(handler)
        for registered, effect in self._exit_handlers:
            if registered == handler:
                effect.cancelled = True

    def _watch_standard_modules(self) -> None:
        """Wraps `warnings` and `atexit`, if they have been imported by now."""
        self._patches.wrap(sys.modules.get("warnings"), "_showwarnmsg_impl", self._warn)
        self._patches.wrap(sys.modules.get("atexit"), "register", self._register)
        self._patches.wrap(sys.modules.get("atexit"), "unregister", self._unregister)

    def _warn(self, _: Any, warning: Any) -> None:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename != warning.filename:
            frame = frame.f_back
        module = None if frame and is_ours(frame) else frame.f_globals.get("__name__") if frame else ""
        if self.stack:
            self.note_effect(effects.Call(effects.warn_again, warning, module))


def _is_lazy(name: str) -> bool:
    """Recognises a module of `importlib.util.LazyLoader`, which would load where no import shows what it does."""
    kind = type(sys.modules.get(name))
    return kind is not type(sys) and issubclass(kind, type(sys)) and "__getattribute__" in vars(kind)
