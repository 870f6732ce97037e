"""Serves torch's `TCPStore` at MASTER_PORT for scripts that dial it by themselves, as they may under torchrun."""

from collections.abc import Iterator

from elaunch.agent.service import LocalNode, Service
from elaunch.agent.torch_store.service import TorchStore


def parts(node: LocalNode) -> Iterator[type[Service]]:
    yield TorchStore
