"""One worker's part of a distributed backward pass.

First the pass explores: it follows the graph from worker to worker, so that each learns which of the tensors
that it sent will get a gradient. Then each worker runs torch's engine once, from all of those at once. So every
node runs once, with its whole gradient, and nothing waits for a result that the loss does not use.

The engine waits for a sent tensor's gradient only when it has nothing else to run, and for the latest message
first. That cannot deadlock: of all the messages being waited for, the latest depends only on later ones.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from elaunch.locks import Lock
from elaunch.rpc.autograd import leaf_gradients
from elaunch.rpc.errors import BackwardAborted, CapturedError
from elaunch.rpc.futures import Future
from elaunch.rpc.gradients import graph_nodes
from elaunch.rpc.gradients.contexts import Context
from elaunch.rpc.replies.pushes import Pushes

Sent = tuple[int, int]  # a message's number, and a tensor's place in it
Reached = dict[int, list[Sent]]  # by sender


class BackwardPass:
    def __init__(self, context: Context, key: tuple[int, int], pushes: Pushes) -> None:
        self._context = context
        self._key = key
        self._pushes = pushes
        self._lock = Lock()
        self._abort_reason: str | None = None
        self._seen: set[Any] = set()
        self._reported: set[tuple[Any, int]] = set()
        self._accumulators: list[Any] = []
        self._stand_ins: dict[Sent, Any] = {}
        self._sent_by_node: dict[Any, Sent] = {}
        self._arrivals: dict[int, Future[Any]] = {}  # by message

    def explore_from_roots(self, roots: Iterable[Any]) -> Reached:
        return self._explore([(root.grad_fn, root.output_nr) for root in roots])

    def explore_from_sent(self, tensors: Iterable[Sent]) -> Reached:
        edges = []
        with self._lock:
            self._check_not_aborted()
            for message, index in tensors:
                self._stand_ins[message, index] = stand_in = self._context.sent[message][index]
                self._sent_by_node[stand_in.grad_fn] = (message, index)
                if message not in self._arrivals:
                    self._arrivals[message] = self._pushes.expect((*self._key, message))
                edges.append((stand_in.grad_fn, 0))
        return self._explore(edges)

    def _explore(self, edges: list[tuple[Any, int]]) -> Reached:
        """Returns the received tensors that these edges lead to, and that no earlier call has returned."""
        reached: Reached = {}
        seen = self._seen
        while edges:
            node, index = edge = edges.pop()
            if node is None:
                continue
            source = getattr(node, "rpc_source", None)
            if source is not None and edge not in self._reported:
                context_id, sender, message = source
                if context_id != self._context.id:
                    raise RuntimeError(
                        f"The loss depends on a tensor that came through RPC in another autograd context "
                        f"({context_id}, not {self._context.id}). detach() what you keep between contexts."
                    )
                self._reported.add(edge)
                reached.setdefault(sender, []).append((message, index))
            if node in seen:
                continue
            seen.add(node)
            if node._sequence_nr() == 0:  # the engine's lowest priority, which `_in_turn` needs for itself
                node._set_sequence_nr(1)
            if type(node) is torch._C._functions.AccumulateGrad:
                self._accumulators.append(node)
            elif type(node).__name__ == "CheckpointFunctionBackward":
                raise RuntimeError(
                    "Distributed autograd cannot see into a reentrant checkpoint. "
                    "Give torch.utils.checkpoint use_reentrant=False."
                )
            elif source is None:
                edges += node.next_functions
        return reached

    def run(self, roots: Sequence[Any], retain_graph: bool) -> None:
        """Returns once this worker has its gradients, and has sent the others theirs."""
        self._check_not_aborted()
        roots = [*roots, *self._in_turn()]
        outer, graph_nodes.this_thread.running = graph_nodes.this_thread.running, self
        try:
            # A GPU's own thread would hand nodes back to this one, which may be waiting by then.
            with (
                torch.autograd.set_multithreading_enabled(False),
                leaf_gradients.collecting(self._context, self._accumulators),
            ):
                torch.autograd.backward(roots, retain_graph=retain_graph)
        finally:
            graph_nodes.this_thread.running = outer

    def _in_turn(self) -> list[Any]:
        """Returns a root that lets the engine at the sent tensors one by one, each time that it runs out of work."""
        if not self._stand_ins:
            return []
        chain = graph_nodes.ZERO
        with graph_nodes.recording():
            for sent in sorted(self._stand_ins):
                chain = chain + self._stand_ins[sent]
                chain.grad_fn._set_sequence_nr(0)
        return [chain]

    def take_gradient(self, node: Any) -> Any:
        message, index = self._sent_by_node[node]
        arrival = self._arrivals[message]
        if not arrival.done():
            arrival._wait(0)
        self._check_not_aborted()
        gradients = arrival.value()
        gradient, gradients[index] = gradients[index], None
        return gradient

    def return_gradients(self, sender: int, message: int, gradients: Sequence[Any]) -> None:
        self._pushes.send(sender, (*self._key, message), list(gradients))

    def abort_if_failed(self, call: Future[Any]) -> None:
        if call._has_failed():
            self.abort("a call to another worker failed")

    def abort(self, reason: str) -> None:
        with self._lock:
            self._abort_reason = self._abort_reason or reason
            messages = list(self._arrivals)
        for message in messages:
            self._pushes.cancel((*self._key, message), CapturedError.saying(reason))

    def _check_not_aborted(self) -> None:
        if self._abort_reason is not None:
            raise BackwardAborted(f"The backward pass was stopped: {self._abort_reason}.")
