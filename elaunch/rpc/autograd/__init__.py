"""Gradients across calls, with the names of `torch.distributed.autograd`."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from elaunch.rpc.autograd.backward_pass import BackwardPass, Reached, Sent
from elaunch.rpc.errors import BackwardAborted, RpcTimeout, WorkerLost
from elaunch.rpc.futures import Future, wait_all
from elaunch.rpc.gradients import contexts
from elaunch.rpc.gradients.contexts import Context
from elaunch.rpc.profiler import torch_profiler
from elaunch.rpc.rrefs.rref import RRefAgent
from elaunch.rpc.runtime import current
from elaunch.rpc.runtime.core import AgentCore

__all__ = ["backward", "context", "get_gradients", "is_available"]

_PassKey = tuple[int, int]  # the worker that began the pass, and a number
_pass_numbers = itertools.count()


def is_available() -> bool:
    """Returns True. It exists because programs written for torch ask."""
    return True


@contextmanager
def context() -> Iterator[int]:
    """Records this thread's calls, so that `backward` can follow them. Yields the context's id."""
    agent: AgentCore = current.get()
    if (outer := contexts.active.get()) is not None and not outer.released:
        raise RuntimeError(
            "Already have an autograd context id for this thread. Contexts do not nest, and a function that is "
            "called inside one runs inside it."
        )
    opened = agent.contexts.open()
    try:
        with contexts.inside(opened):
            yield opened.id
    finally:
        if current.agent is agent:
            agent.contexts.close(opened)


def get_gradients(context_id: int) -> dict[Any, Any]:
    """Returns this worker's leaf tensors that have a gradient in the context, each with that gradient."""
    found = _find(context_id)
    with found.lock:
        return dict(found.gradients)


def backward(context_id: int, roots: Sequence[Any], retain_graph: bool = False) -> None:
    """Adds the gradients of these scalars to the context, on every worker. Returns when all are done."""
    if not isinstance(roots, Sequence) or not all(isinstance(root, torch.Tensor) for root in roots):
        raise TypeError(
            "backward() got incompatible function arguments: roots is a list of tensors, as in [loss]."
        )
    found = _find(context_id)
    _check_roots(roots)
    with torch_profiler.scope("torch::distributed::autograd::backward"), contexts.inside(None):
        _coordinate(found, roots, bool(retain_graph))


def _find(context_id: int) -> Context:
    agent: AgentCore = current.get()
    return agent.contexts.get(operator.index(context_id))


def _check_roots(roots: Sequence[Any]) -> None:
    if not roots:
        raise RuntimeError("No tensors provided for gradient computation. Give a list such as [loss].")
    for number, root in enumerate(roots):
        if not root.requires_grad:
            raise RuntimeError(f"requires_grad not set on root {number}. Compute it with gradients enabled.")
        if root.numel() != 1:
            raise RuntimeError(f"Root {number} is not a scalar, all roots need to be scalar. Give its sum().")
        if root.grad_fn is None:
            raise RuntimeError(
                f"Root {number} does not have a valid gradient function. Compute it inside the context."
            )


def _coordinate(found: Context, roots: Sequence[Any], retain_graph: bool) -> None:
    """Leads a pass. No other worker waits for a call of its own, so a long chain of calls holds few threads."""
    agent: AgentCore = current.get()
    key = (agent.rank, next(_pass_numbers))
    own = _pass(found, key)
    others: set[int] = set()
    runs: list[Future[Any]] = []
    try:
        frontier = [own.explore_from_roots(roots)]
        while reached := _merged(frontier):
            here = reached.pop(agent.rank, [])
            others.update(reached)
            calls = [_call(peer, _explore, found.id, key, tensors) for peer, tensors in reached.items()]
            frontier = [own.explore_from_sent(here), *wait_all(calls)]
        for peer in others:
            runs.append(_call(peer, _run, found.id, key, retain_graph))
            runs[-1]._watch(own.abort_if_failed)
        try:
            _run_here(own, roots, retain_graph)
        except BackwardAborted:
            for run in filter(lambda run: run._has_failed(), runs):
                run.value()
            raise
        wait_all(runs)
    except BaseException:
        with suppress(RuntimeError):  # RPC has been shut down, and the others will notice that
            for peer in others:
                _call(peer, _abort, found.id, key)
        raise
    finally:
        _forget(found, key)


def _merged(frontier: list[Reached]) -> Reached:
    merged: Reached = {}
    for reached in frontier:
        for sender, tensors in reached.items():
            merged.setdefault(sender, []).extend(tensors)
    return merged


def _call(peer: int, function: Any, *args: Any) -> Future[Any]:
    agent: RRefAgent = current.get()
    return agent.calls.call_internal(peer, function, args)


def _pass(found: Context, key: _PassKey) -> BackwardPass:
    with found.lock:
        if found.released:
            raise BackwardAborted("The backward pass was stopped: its autograd context was released.")
        if key not in found.passes:
            found.passes[key] = BackwardPass(found, key, current.get().calls.pushes)
        backward_pass = found.passes[key]
    assert isinstance(backward_pass, BackwardPass)
    return backward_pass


def _forget(found: Context, key: _PassKey) -> None:
    with found.lock:
        backward_pass = found.passes.pop(key, None)
    if backward_pass is not None:
        backward_pass.abort("it failed on another worker")  # no effect on one that has run to its end


def _run_here(backward_pass: BackwardPass, roots: Sequence[Any], retain_graph: bool) -> None:
    try:
        backward_pass.run(roots, retain_graph)
    except (BackwardAborted, RpcTimeout, WorkerLost):
        raise
    except Exception as error:
        raise RuntimeError(f"Error on Node {current.get().info.id}: {error}") from error


# The other workers are called with these.


def _explore(context_id: int, key: _PassKey, tensors: list[Sent]) -> Reached:
    return _pass(_find(context_id), key).explore_from_sent(tensors)


def _run(context_id: int, key: _PassKey, retain_graph: bool) -> None:
    found = _find(context_id)
    if not isinstance(backward_pass := found.passes.get(key), BackwardPass):
        raise BackwardAborted("The backward pass was stopped before it began on this worker.")
    try:
        _run_here(backward_pass, (), retain_graph)
    finally:
        _forget(found, key)


def _abort(context_id: int, key: _PassKey) -> None:
    agent: AgentCore = current.get()
    if (found := agent.contexts.find(context_id)) is not None:
        _forget(found, key)


def _backward_from_value(rref: Any, context_id: int, retain_graph: bool) -> None:
    """Carries out `RRef.backward` on the owner."""
    root = rref.local_value()
    if not isinstance(root, torch.Tensor):
        raise RuntimeError(f"RRef should contain a tensor for .backward(), not {type(root).__name__}.")
    if context_id == -1:
        root.backward(retain_graph=retain_graph)
    else:
        backward(context_id, [root], retain_graph)
