"""Linear regression with a parameter server that applies its trainers' gradients in batches.

    elaunch --nproc-per-node 4 examples/parameter_server.py

Rank 0 serves the weights, and every other rank trains.
"""

import os
import threading

import numpy as np

from elaunch import rpc

STEPS = 100
LEARNING_RATE = 0.1
TRUE_WEIGHTS = np.linspace(-1, 1, 16)


class ParameterServer:
    def __init__(self, num_trainers):
        self.weights = np.zeros_like(TRUE_WEIGHTS)
        self.updates = 0
        self._num_trainers = num_trainers
        self._gradients = []
        self._next_weights = rpc.Future()
        self._lock = threading.Lock()  # handlers run on several threads

    def get_weights(self):
        return self.weights

    @rpc.functions.async_execution
    def update(self, gradient):
        """Answers with the new weights once every trainer has sent a gradient. No thread waits meanwhile."""
        with self._lock:
            answer = self._next_weights
            self._gradients.append(gradient)
            if len(self._gradients) == self._num_trainers:
                self.weights = self.weights - LEARNING_RATE * np.mean(self._gradients, axis=0)
                self.updates += 1
                self._gradients, self._next_weights = [], rpc.Future()
                answer.set_result(self.weights)
        return answer


def train(server):
    random = np.random.default_rng(rpc.get_worker_info().id)
    weights = server.rpc_sync().get_weights()
    for _ in range(STEPS):
        inputs = random.normal(size=(64, len(weights)))
        errors = inputs @ weights - inputs @ TRUE_WEIGHTS
        weights = server.rpc_sync().update(2 * inputs.T @ errors / len(inputs))


def main():
    rank = int(os.environ["RANK"])
    if int(os.environ["WORLD_SIZE"]) < 2:
        raise SystemExit("This example needs a server and a trainer. Give --nproc-per-node 2 or more.")
    rpc.init_rpc(f"trainer{rank}" if rank else "server")
    if rank == 0:
        trainers = rpc.get_worker_infos()[1:]
        server = ParameterServer(len(trainers))
        reference = rpc.RRef(server)
        rpc.wait_all([rpc.rpc_async(trainer, train, (reference,), timeout=0) for trainer in trainers])
        error = np.abs(server.weights - TRUE_WEIGHTS).max()
        print(f"{server.updates} updates from {len(trainers)} trainers, largest error {error:.1e}")
    rpc.shutdown()  # the trainers serve here until the server is done


if __name__ == "__main__":
    main()
