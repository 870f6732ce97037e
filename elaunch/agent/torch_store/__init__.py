"""Serves torch's `TCPStore` at MASTER_PORT for scripts that dial it by themselves, as they may under torchrun."""

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.service import LocalNode


def parts(node: LocalNode) -> Parts:
    from elaunch.agent.torch_store.service import TorchStore

    yield TorchStore


FEATURE = Feature(parts)
