import pytest

from elaunch.agent.hangs import blame
from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.views import Frame, RankView

C10D = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
CUDA = "/env/lib/python3.11/site-packages/torch/cuda/__init__.py"
PLACES = {
    "a": [Frame("/job/train.py", 10, "load")],
    "A": [Frame("/other/checkout/train.py", 10, "load")],
    "b": [Frame("/job/train.py", 20, "save")],
    "c": [Frame("/job/train.py", 30, "evaluate")],
    "w": [Frame(C10D, 100, "all_reduce"), Frame("/job/train.py", 40, "step")],
    "W": [Frame(C10D, 105, "all_reduce"), Frame("/job/train.py", 40, "step")],
    "v": [Frame(C10D, 200, "barrier"), Frame("/job/train.py", 50, "step")],
    "i": [Frame("/job/train.py", 60, "step", "print(loss.item())")],
    "t": [Frame("/job/train.py", 70, "step", "batch = batch.to(device)")],
    "y": [Frame(CUDA, 1000, "synchronize"), Frame("/job/train.py", 75, "step")],
    "l": [Frame("/job/train.py", 80, "step", "if loss < best:")],
    "z": [Frame("/job/train.py", 90, "load", "time.sleep(60)")],
    "q": [Frame("/usr/lib/python3.11/threading.py", 327, "wait"), Frame("/job/train.py", 95, "load")],
    "g": [
        Frame("/usr/lib/python3.11/logging/__init__.py", 377, "getMessage"),
        Frame("/job/train.py", 97, "log"),
    ],
}


def views_of(places, steps=None, gpu=False):
    """A letter a rank: a place, x for exited, s for stopped, or ? for no answer."""
    return [
        RankView(
            rank,
            host="node",
            exitcode=0 if letter == "x" else None,
            stopped=letter == "s",
            step=steps and steps[rank],
            threads=[PLACES[letter]] if letter in PLACES else [],
            no_stack="" if letter in PLACES else letter,
            uses_gpu=gpu,
        )
        for rank, letter in enumerate(places)
    ]


@pytest.mark.parametrize(
    ("places", "steps", "odd"),
    [
        ("a", None, [0]),
        ("wa", None, [1]),
        ("ai", None, [0]),
        ("aaba", None, [2]),
        ("aAAa", None, []),
        ("wWww", None, []),
        ("wvWw", None, [1]),
        ("waaa", None, [1, 2, 3]),
        ("waab", None, [3]),
        ("wvaw", None, [2]),
        ("wabw", None, [1, 2]),
        ("ab", None, []),
        ("abc", None, []),
        ("ab", [5, 4], [1]),
        ("wwww", [5, 5, 6, 5], [2]),
        ("wwww", [5, 5, 6, 6], []),
        ("wwww", [5, None, None, 6], []),
        ("bsaa", None, [1]),
        ("ss", None, []),
        ("w?ww", None, [1]),
        ("wxww", None, [1]),
        ("xxxa", None, [3]),
        ("xxxw", None, [3]),
    ],
)
def test_the_odd_ranks(places, steps, odd):
    views = views_of(places, steps)
    found = blame.odd_ranks(views)
    assert [view.rank for view in found] == odd
    named, summary = blame.explain(views, found, "silence")
    assert named.rank == (odd or [0])[0]
    assert ("no rank stands out" in summary) == (not odd)


@pytest.mark.parametrize(
    ("places", "odd", "certain"),
    [
        ("tzi", [1], True),
        ("tzzzz", [1, 2, 3, 4], True),
        ("lqq", [1, 2], True),
        ("gqy", [1], True),
        ("tst", [1], True),
        ("txi", [1], True),
        ("t?l", [1], True),
        ("tat", [1], False),
        ("laa", [0], False),
        ("wlw", [1], False),
        ("tii", [], False),
        ("wtw", [], False),
        ("wvw", [], False),
        ("t", [0], True),
    ],
)
def test_a_line_that_may_wait_for_the_gpu_is_no_evidence(places, odd, certain):
    """The stacks are synthetic."""
    views = views_of(places, gpu=True)
    found = blame.odd_ranks(views)
    assert ([view.rank for view in found], blame.is_certain(views, found)) == (odd, certain)


def test_a_rank_may_wait_for_the_gpu_through_another_thread():
    views = views_of("tqt", gpu=True)
    views[1].threads.append(PLACES["t"])
    assert blame.odd_ranks(views) == [views[1]] and not blame.is_certain(views, [views[1]])


def test_a_loop_does_not_wait_for_the_gpu():
    views = views_of("ttt", gpu=True)
    views[1].moving_frames = 1
    assert blame.odd_ranks(views) == [views[1]] and blame.is_certain(views, [views[1]])
    assert "ranks 0, 2 on node (waiting for the GPU):" in blame.show_odd_first(views, [views[1]], False)


def test_a_dump_is_read_with_the_main_thread_first():
    dump = (
        'Thread 0x01 (most recent call first):\n  File "/lib/python3.11/threading.py", line 3 in wait\n\n'
        'Current thread 0x02 (most recent call first):\n  File "/job/tr\\xe4in.py", line ??? in \\u8a13\n'
        '  File "/x/elaunch/worker/bootstrap.py", line 9 in run_main\n  File "/x/template.py", line 1 in fork\n'
    )
    assert stacks.parse(dump) == [
        [Frame("/job/träin.py", 0, "訓")],
        [Frame("/lib/python3.11/threading.py", 3, "wait")],
    ]
