"""JAX's multi-process runtime, started from the variables that elaunch sets.

    elaunch --nproc-per-node 2 --max-restarts 3 examples/jax_distributed.py --checkpoint weights.npz

The workers fit one linear model, each on its own part of every batch. Every round has a fresh MASTER_PORT, on
which rank 0 serves JAX's coordinator. On GPUs, add --virtual-local-rank to give each worker one of them.
"""

import argparse
import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint", default="weights.npz")
parser.add_argument("--steps", type=int, default=500)
options = parser.parse_args()

rank, host = int(os.environ["RANK"]), os.environ["MASTER_ADDR"]
address = f"{f'[{host}]' if ':' in host else host}:{os.environ['MASTER_PORT']}"
# JAX would otherwise take SIGTERM for a notice of preemption and go on, and each restart would wait out the grace.
jax.config.update("jax_enable_preemption_service", False)
jax.distributed.initialize(
    coordinator_address=address,
    num_processes=int(os.environ["WORLD_SIZE"]),
    process_id=rank,
    cluster_detection_method="deactivate",  # under srun, Slurm's tasks are the agents
)
by_rows = NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec("batch"))
TRUTH = np.arange(8, dtype=np.float32)


@jax.jit
def train_step(weights, inputs):
    loss, gradient = jax.value_and_grad(lambda w: ((inputs @ w - inputs @ TRUTH) ** 2).mean())(weights)
    return weights - 0.01 * gradient, loss


weights, first_step = np.zeros(8, np.float32), 0
if os.path.exists(options.checkpoint):
    with np.load(options.checkpoint) as saved:
        weights, first_step = saved["weights"], int(saved["step"])
print(
    f"rank {rank} (pid {os.getpid()}) starts at step {first_step}, with {jax.device_count()} devices in all"
)

for step in range(first_step + 1, options.steps + 1):
    rows = np.random.default_rng([step, rank]).standard_normal((32 * jax.local_device_count(), 8), np.float32)
    weights, loss = train_step(weights, jax.make_array_from_process_local_data(by_rows, rows))
    loss.block_until_ready()
    if step % 50 == 0 and rank == 0:
        with open(options.checkpoint + ".partial", "wb") as file:
            np.savez(file, weights=weights, step=step)
        os.replace(options.checkpoint + ".partial", options.checkpoint)
        print(f"step {step}: loss {loss:.4f}, saved")
