import pytest

from elaunch.agent.hangs import blame
from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.views import Frame, RankView

C10D = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
PLACES = {
    "a": [Frame("/job/train.py", 10, "load")],
    "A": [Frame("/other/checkout/train.py", 10, "load")],
    "b": [Frame("/job/train.py", 20, "save")],
    "c": [Frame("/job/train.py", 30, "evaluate")],
    "w": [Frame(C10D, 100, "all_reduce"), Frame("/job/train.py", 40, "step")],
    "W": [Frame(C10D, 105, "all_reduce"), Frame("/job/train.py", 40, "step")],
    "v": [Frame(C10D, 200, "barrier"), Frame("/job/train.py", 50, "step")],
    "i": [Frame("/job/train.py", 60, "step", "print(loss.item())")],
}


def views_of(places, steps=None):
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
