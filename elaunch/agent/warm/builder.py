"""Keeps one template in step with the list of imports.

`ready` is always fit to fork from, and is replaced only while no workers are being forked. A build that began before
a `discard()` never becomes `ready`.
"""

import asyncio
import time
from collections.abc import Callable

from elaunch.agent.host import Host
from elaunch.agent.warm import WarmOptions
from elaunch.agent.warm.forking import TemplateError
from elaunch.agent.warm.imports import Imports, contradicts
from elaunch.agent.warm.template import Template

_MAX_ATTEMPTS = 12
_NEWSWORTHY_GROWTH = 1.1
_NAMED_COLD_MODULES = 4


class Builder:
    def __init__(self, host: Host, say: Callable[[str], None]) -> None:
        self.ready: Template | None = None
        self.handing_over = asyncio.Lock()  # held while workers are forked, so that `ready` is not replaced
        self._host, self._say, self._spec = host, say, host.options(WarmOptions)
        self._excluded = dict.fromkeys(self._spec.no_preload, "")
        self._cold = dict(self._excluded)  # each with its reason
        self._announced: tuple[int, list[str]] | None = None
        self._discards = 0
        self.are_arguments_changed = False  # by an operator, so that no import may keep them

    def exclude(self, module: str, reason: str) -> None:
        self._excluded[module] = self._cold[module] = reason

    def discard(self) -> None:
        """Ends the template, and forgets which modules were unsafe, since a new version of one may be safe."""
        if self.ready:
            self.ready.end()
        self.ready, self._announced, self._cold = None, None, dict(self._excluded)
        self._discards += 1

    def drop_if_contradicted(self, imports: Imports) -> None:
        loaded = self.ready.loaded if self.ready else {}
        pairs = {
            (id(old), id(imports[name])): (old, imports[name])
            for name, old in loaded.items()
            if name in imports
        }
        if any(contradicts(old, new) for old, new in pairs.values()):
            self.discard()

    async def build(self, imports: Imports, in_a_hurry: bool) -> None:
        """Replaces the template, once a successor with these imports is ready. Raises `TemplateError`."""
        began_at, discards = time.monotonic(), self._discards
        wanted: Imports = imports | {name: {} for name in self._spec.preload if name not in imports}
        if self.ready and all(name in self.ready.loaded or self._is_cold(name) for name in wanted):
            return
        base = self.ready or await Template.start(self._host, self._spec.preload, self.are_arguments_changed)
        try:
            successor = await self._grow(base, wanted, in_a_hurry)
        except TemplateError:
            if discards == self._discards:
                raise
            return
        finally:
            if base is not self.ready:
                base.end()
        async with self.handing_over:
            if discards != self._discards:
                successor.end()
                return
            base.end()
            self.ready = successor
        self._announce(successor, time.monotonic() - began_at)

    async def _grow(self, base: Template, wanted: Imports, in_a_hurry: bool) -> Template:
        suspects: set[str] = set()
        for _ in range(_MAX_ATTEMPTS):
            if successor := await base.successor(wanted, self._cold, suspects, in_a_hurry):
                return successor
        raise TemplateError(f"{_MAX_ATTEMPTS} attempts at a template each found another unsafe module")

    def _is_cold(self, name: str) -> bool:
        while name and name not in self._cold:
            name = name.rpartition(".")[0]
        return bool(name)

    def _announce(self, template: Template, took_s: float) -> None:
        """Says that the template is ready, unless it has only gained a module or two since the last time."""
        causes = [
            f"{name} {why}" for name, why in self._cold.items() if why and not why.startswith("imports ")
        ]
        count, announced = len(template.loaded), self._announced
        if announced and count < announced[0] * _NEWSWORTHY_GROWTH and causes == announced[1]:
            return
        self._announced = count, causes
        text = f"warm starts are ready: {count} modules preloaded in {took_s:.1f} s"
        if causes:
            unnamed = len(causes[_NAMED_COLD_MODULES:])
            named = "; ".join(causes[:_NAMED_COLD_MODULES])
            if unnamed:
                named += f"; and {unnamed} more"
            text += f". These stay cold, with their importers: {named}"
        self._say(" ".join(text.split()))
