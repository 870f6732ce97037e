"""Replica groups train one model with torchft. When one is killed, the others go on, and it catches up from them.

pip install torchft 'opentelemetry-sdk==1.39.*' 'opentelemetry-exporter-otlp-proto-http==1.39.*'
elaunch --job examples/torchft_ddp.toml
"""

import os
import time
from datetime import timedelta

import torch
from torchft import Manager, Optimizer, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport

STEPS = int(os.environ.get("STEPS", 500))
TIMEOUT = timedelta(seconds=10)

group = int(os.environ["REPLICA_GROUP_ID"])
model = torch.nn.Linear(16, 1)
sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def load_state(state):
    model.load_state_dict(state["model"])
    sgd.load_state_dict(state["optimizer"])


links = ProcessGroupGloo(TIMEOUT)
manager = Manager(
    pg=links,
    load_state_dict=load_state,
    state_dict=lambda: {"model": model.state_dict(), "optimizer": sgd.state_dict()},
    min_replica_size=1,
    replica_id=f"group{group}",
    hostname=os.environ["ELAUNCH_LOCAL_ADDR"],
    timeout=TIMEOUT,
    checkpoint_transport=PGTransport(links, TIMEOUT, torch.device("cpu")),
)
optimizer = Optimizer(manager, sgd)
print(f"started as pid {os.getpid()} at {time.time():.3f}")

while manager.current_step() < STEPS:
    batch = torch.randn(32, 16)
    optimizer.zero_grad()
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    # The DistributedDataParallel of torchft 0.2.0 can fail an assertion when a peer dies during this.
    for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
        work.wait()
    optimizer.step()
    time.sleep(0.02)  # stands in for a larger model
    weights = sum(parameter.double().sum().item() for parameter in model.parameters())
    print(f"step {manager.current_step()}: {manager.num_participants()} groups, weights sum to {weights!r}")
manager.shutdown()
