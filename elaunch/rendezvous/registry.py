"""Back ends by name: the built-in ones, those registered in code, and entry points."""

from collections.abc import Callable

from elaunch.errors import ConfigError
from elaunch.rendezvous.builtin import BuiltinRendezvous
from elaunch.rendezvous.config import BACKENDS
from elaunch.rendezvous.external_backend import create_handler
from elaunch.rendezvous.handler import RendezvousHandler, RendezvousParameters

Creator = Callable[[RendezvousParameters], RendezvousHandler]

ENTRY_POINT_GROUP = "elaunch.rendezvous_handlers"


class RendezvousHandlerRegistry:
    def __init__(self) -> None:
        self._creators: dict[str, Creator] = dict.fromkeys(BACKENDS, BuiltinRendezvous)

    def register(self, backend: str, creator: Creator) -> None:
        if self._creators.setdefault(backend, creator) != creator:
            raise ValueError(f"the rendezvous back end {backend!r} is already registered")

    def creator_of(self, backend: str) -> Creator:
        if creator := self._creators.get(backend) or self._creators.get(backend.strip().lower()):
            return creator
        from importlib.metadata import entry_points  # slow to import, and most jobs never need it

        plugins = entry_points(group=ENTRY_POINT_GROUP)
        if backend not in plugins.names:
            known = ", ".join(sorted({*self._creators, *plugins.names}))
            raise ConfigError(f"there is no rendezvous back end {backend!r}. Choose from {known}.")
        try:
            plugin: Creator = plugins[backend].load()
        except Exception as error:
            raise ConfigError(
                f"the rendezvous back end {backend!r} fails to load ({error!r}). Reinstall its package."
            ) from None
        return plugin

    def create_handler(self, params: RendezvousParameters) -> RendezvousHandler:
        creator = self.creator_of(params.backend)
        return creator(params) if creator is BuiltinRendezvous else create_handler(creator, params)


rendezvous_handler_registry = RendezvousHandlerRegistry()


def get_rendezvous_handler(params: RendezvousParameters) -> RendezvousHandler:
    return rendezvous_handler_registry.create_handler(params)
