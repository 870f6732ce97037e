"""Verdicts on made-up samples. Those of ranks with a GPU are synthetic, in the shape that NCCL gives them."""

import random
import zlib

import pytest

from elaunch.agent.inspection.views import Frame
from elaunch.agent.slowness import records, summary, verdict
from elaunch.agent.slowness.records import Flow, Profile, RankProfile, merge
from elaunch.agent.slowness.sampling.activities import activity_of
from elaunch.agent.slowness.sampling.reader import Sample
from elaunch.agent.slowness.sampling.trace import Trace, summarise

TORCH = "/env/lib/python3.11/site-packages/torch"
SEEDS = range(20)


def at(source, *inner, state="R", is_collecting=False):
    """A sample at a line of the script, inside the (file, function) pairs, of which the innermost comes first."""
    script = Frame("/job/train.py", zlib.crc32(source.encode()) % 900, "<module>", source)
    return Sample((*(Frame(file, 1, function) for file, function in inner), script), state, is_collecting)


LOADER = at("batch = next(batches)", (f"{TORCH}/utils/data/dataloader.py", "__next__"), state="S")
FORWARD = at("loss = model(batch)", (f"{TORCH}/nn/modules/linear.py", "forward"))
BACKWARD = at("loss.backward()", (f"{TORCH}/autograd/graph.py", "_engine_run_backward"), state="S")
ITEM, TO_DEVICE, HIDDEN = at("log(loss.item())"), at("batch = batch.to(device)"), at("if loss < best:")
SAVE = at("torch.save(model, path)", (f"{TORCH}/serialization.py", "save"))
COMPILE = at("loss = model(batch)", (f"{TORCH}/_dynamo/convert_frame.py", "_compile"))
GARBAGE = at("rows = parse(text)", is_collecting=True)
LAUNCHES = [
    at(f"loss = model(batch)  # {n}", (f"{TORCH}/nn/modules/linear.py", "forward")) for n in range(30)
]


def profile_of(ranks, seed=0, uses_gpu=False, has_steps=True):
    """Samples each rank for 5 s. A rank is a function that takes a step and returns its (sample, seconds)."""
    chance, parts = random.Random(seed), []
    times = [1 + (number + chance.random()) / 30 for number in range(150)]
    for rank, plan in enumerate(ranks):
        trace, now, step = Trace(rank, uses_gpu), 0.0, 0
        while now < 6:
            for sample, time_s in plan(step):
                trace.samples += [(each, sample) for each in times if now <= each < now + time_s]
                now += time_s
            step += 1
            if has_steps:
                trace.beats[now] = step
        found = summarise(trace, f"node{rank}", "stacks")
        parts.append(Profile([found], rank_count=1, totals=found.counts))
    return merge(parts)


def always(*parts):
    return lambda step: parts


def named(profile):
    found = verdict.find_slow_ranks(profile, sure=True)
    return sorted(found.hosts) if found else []


@pytest.mark.parametrize(
    ("sample", "on_cpu", "on_gpu"),
    [
        (LOADER, "loading", "loading"),
        (FORWARD, "computing", "launching"),
        (BACKWARD, "waiting", "device"),
        (BACKWARD._replace(state="R"), "computing", "device"),
        (BACKWARD._replace(state="T"), "stopped", "stopped"),
        (BACKWARD._replace(is_collecting=True), "waiting", "device"),
        (ITEM, "computing", "device"),
        (TO_DEVICE, "computing", "device"),
        (ITEM._replace(state="S"), "waiting", "device"),
        (SAVE, "saving", "saving"),
        (COMPILE, "compiling", "compiling"),
        (GARBAGE, "collecting", "collecting"),
        (at("evaluate()", ("/job/train.py", "evaluate")), "evaluating", "evaluating"),
        (at("import late", ("<frozen importlib._bootstrap>", "_find_and_load")), "computing", "computing"),
        (Sample((), "R", False), "computing", "computing"),
    ],
)
def test_what_a_rank_is_doing(sample, on_cpu, on_gpu):
    assert (activity_of(sample, False), activity_of(sample, True)) == (on_cpu, on_gpu)


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize("waits_at", [BACKWARD, ITEM, TO_DEVICE, HIDDEN])
def test_on_gpus_the_rank_that_is_off_the_device_is_named(waits_at, has_steps):
    victim = always((LOADER, 0.01), (FORWARD, 0.02), (waits_at, 0.13))
    slow = always((LOADER, 0.12), (FORWARD, 0.02), (waits_at, 0.02))
    profile = profile_of([victim, slow, victim], uses_gpu=True, has_steps=has_steps)
    found = verdict.find_slow_ranks(profile, sure=True)
    assert found.hosts == {1: "node1"} and "loading, above all at train.py:" in found.reason
    assert "(batch = next(batches)), inside __next__ of torch/utils/data/dataloader.py" in found.reason


@pytest.mark.parametrize(
    "other",
    [
        always((HIDDEN, 0.15)),
        always((TO_DEVICE, 0.15)),
        always(*((each, 0.005) for each in LAUNCHES)),  # It never synchronizes, so its queue is full.
        always((LOADER, 0.06), (ITEM, 0.09)),  # Its loader runs while the GPU works.
    ],
)
def test_on_gpus_a_rank_that_waits_for_the_device_elsewhere_is_not(other):
    logs = always((FORWARD, 0.01), (ITEM, 0.14))
    for ranks in ([logs, other], [other, logs, logs]):
        profile = profile_of(ranks, uses_gpu=True)
        assert named(profile) == []
        assert not verdict.bears_out_lateness(profile, ranks.index(logs), sure=True)


def test_late_heartbeats_count_only_if_the_others_wait_somewhere():
    def is_borne_out(late, other):
        return verdict.bears_out_lateness(profile_of([always(*late), always(*other)]), 0, sure=True)

    assert is_borne_out([(FORWARD, 0.1)], [(FORWARD, 0.07), (BACKWARD, 0.03)])
    assert is_borne_out([(FORWARD, 0.1)], [(FORWARD, 0.07), (at("comm.Allreduce(ours, sums)"), 0.03)])
    assert not is_borne_out([(FORWARD, 0.1)], [(FORWARD, 0.1)])
    item, to_device = (each._replace(state="S") for each in (ITEM, TO_DEVICE))
    assert not is_borne_out([(FORWARD, 0.08), (item, 0.02)], [(FORWARD, 0.08), (to_device, 0.02)])
    assert verdict.bears_out_lateness(Profile(), 0, sure=True)
    assert not verdict.bears_out_lateness(merge([Profile(), Profile(uses_gpu=True)]), 0, sure=True)


@pytest.mark.parametrize(
    "name", ["train_and_evaluate", "train_and_save", "load_and_train", "train_eval_loop", "cross_validation"]
)
def test_the_name_of_the_function_around_the_training_loop_hides_nothing(name):
    def inside(sample):
        return sample._replace(stack=(*sample.stack, Frame("/job/train.py", 1, name)))

    assert [activity_of(inside(each), False) for each in (FORWARD, SAVE)] == ["computing", "saving"]
    victim = always((inside(LOADER), 0.01), (inside(BACKWARD), 0.1))
    assert named(profile_of([victim, always((inside(LOADER), 0.11)), victim])) == [1]


@pytest.mark.parametrize(
    ("pause", "rank", "is_named"),
    [(FORWARD, 1, False), (LOADER, 0, False), (LOADER, 1, True), (GARBAGE, 0, True)],
)
def test_a_pause_in_a_few_steps_is_named_only_if_it_is_a_fault(pause, rank, is_named):
    def plan(during_pause):
        return lambda step: [(FORWARD, 0.04), (BACKWARD, 0.005), (during_pause, 0.5 * (step % 10 == 0))]

    ranks = [plan(pause if each == rank else BACKWARD) for each in range(3)]
    for seed in SEEDS:
        assert named(profile_of(ranks, seed)) == [rank] * is_named


@pytest.mark.parametrize("task", [SAVE, COMPILE])
def test_a_task_of_one_rank_is_no_alarm_even_in_every_step_but_a_profile_shows_it(task):
    profile = profile_of(
        [always((FORWARD, 0.04), (task, 0.1)), *[always((FORWARD, 0.04), (BACKWARD, 0.1))] * 2]
    )
    assert named(profile) == []
    assert "rank 0 on node0 differs: it spends 7" in summary.summary_of(profile)
    assert task.stack[-1].source in summary.summary_of(profile)


@pytest.mark.parametrize("slow", [None, 0, 4321])
def test_relays_pass_on_few_of_many_ranks_and_the_slow_one_is_among_them(slow):
    chance = random.Random(0)

    def rank(number):
        waits = sum(chance.random() < (0.05 if number == slow else 0.6) for _ in range(150))
        counts = {"waiting": waits, "computing": 150 - waits}
        return Profile([RankProfile(number, "host", counts, counts, steps=30)], rank_count=1, totals=counts)

    level = [rank(number) for number in range(5000)]
    while len(level) > 1:
        level = [merge(level[first : first + 16]) for first in range(0, len(level), 16)]
    [profile] = level
    assert profile.rank_count == 5000 and sum(profile.totals.values()) == 5000 * 150
    assert len(profile.ranks) <= records.MAX_TYPICAL + records.MAX_BUSIEST
    assert named(profile) == [slow] * (slow is not None)


@pytest.mark.parametrize(
    ("busy", "hosts", "words"),
    [
        ((0.9, 0.9, 0.02, 0.03), {1: "b"}, "the network link at b's is slow"),
        ((0.02, 0.9, 0.02, 0.03), {}, "the link between b and c is slow"),
        ((0.9, 0.02, 0.9, 0.03), None, ""),
        ((0.9, 0.9, 0.8, 0.9), None, ""),
        ((0.2, 0.2, 0.01, 0.01), None, ""),
    ],
)
def test_a_link_is_named_by_the_end_that_its_slow_connections_share(busy, hosts, words):
    profile = profile_of([always((FORWARD, 0.02), (BACKWARD, 0.2))] * 4)
    ring = enumerate(zip("abcd", "bcda", busy, strict=True))
    profile.flows = [Flow(a, [rank], f"{a}'s", f"{b}'s", 10**7, share) for rank, (a, b, share) in ring]
    profile.addresses = {flow.source for flow in profile.flows}
    found = verdict.find_slow_link(profile)
    assert (found and found.hosts) == hosts and words in (found.reason if found else "")


@pytest.mark.parametrize("uploads", [["a1"], ["a1", "a2"], ["a1", "b1", "c1"]])
def test_an_upload_to_a_server_outside_the_job_is_no_slow_link(uploads):
    profile = profile_of([always((FORWARD, 0.02), (ITEM, 0.2))] * 3, uses_gpu=True)
    profile.flows = [Flow(a, [n], a, b, 10**5, 0.01) for n, (a, b) in enumerate(("ab", "bc", "ca"))]
    profile.flows += [Flow(node, ["abc".index(node)], node, server, 10**5, 0.9) for node, server in uploads]
    profile.addresses = set("abc")
    assert verdict.find_slow_link(merge([profile])) is None
