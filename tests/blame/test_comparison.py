"""The comparison of collectives, on synthetic records in the form of torch's dumps."""

import json

import pytest

from elaunch.agent.flight_recorder.comparison import compare
from elaunch.agent.flight_recorder.dumps import Dump, collectives_of
from elaunch.agent.flight_recorder.records import FlightRecords, Rank, merge

CALLS = {
    "g": ("all_reduce", [[20]]),
    "G": ("all_reduce", [[4, 5]]),
    "l": ("all_reduce", [[1]]),
    "7": ("all_reduce", [[7]]),
    "b": ("barrier", []),
    "t": ("all_to_all", [[3]]),
    "T": ("all_to_all", [[9]]),
    "s": ("send 0->1", [[6]]),
    "r": ("recv 0<-2", [[6]]),
}
STEPS = "gl" * 5
BATCHES = {"c": "gl", "C": "g7", "p": "sr"}  # the calls in each


def dump_of(calls):
    """A letter a call. "/" switches to the group "sub" and back, and "|" between calls that ended and open ones."""
    entries, collectives, transfers, group, is_open = [], [0, 0], [0, 0], 0, False
    for letter in calls:
        if letter == "/":
            group = 1 - group
        elif letter == "|":
            is_open = not is_open
        else:
            is_p2p = letter in "psr"
            (transfers if is_p2p else collectives)[group] += 1
            shared = {"pg_id": group, "process_group": [str(group), ("default_pg", "sub")[group]]}
            shared |= {"collective_seq_id": collectives[group], "p2p_seq_id": transfers[group]}
            # Only the entry that closes a batch ever ends, and it is never marked as a send or a receive.
            parts = [(*CALLS[call], is_p2p, False) for call in BATCHES.get(letter, "")]
            last = ("coalesced", [], False) if parts else (*CALLS[letter], is_p2p)
            for name, sizes, marked, retired in [*parts, (*last, not is_open)]:
                entry = shared | {"profiling_name": f"nccl:{name}", "is_p2p": marked, "retired": retired}
                entry |= {"input_sizes": sizes, "input_dtypes": ["Float"] * len(sizes)}
                entries.append(entry | {"time_created_ns": len(entries)})
    return Dump.parse(b"version 1\ntrace " + json.dumps({"entries": entries}).encode())


def records_of(*ranks):
    """Each rank is its calls, or its state and its calls. None stands for no record.

    The state "gpu" is that of a rank whose stack may be waiting for the GPU, so that only its record tells.
    """
    parts = []
    for number, rank in enumerate(ranks):
        state, calls = rank if isinstance(rank, tuple) else ("waiting", rank)
        seen = collectives_of(dump_of(calls), len(ranks)) if calls else None
        rank = Rank(number, 0, "id", "host", 1, state, bool(seen), f"train.py:{40 + number}")
        rank.in_call = state not in ("busy", "gpu")
        if seen:
            rank.last_group, rank.open_group = seen.last_group, seen.open_group
        if state == "gpu":
            rank.state, rank.may_wait_for_device = "waiting" if rank.open_group else "busy", True
        parts.append(FlightRecords([rank], [(log, [number]) for log in seen.logs] if seen else []))
    return merge(parts)


def on_gpus(*ranks):
    return [("gpu", calls) for calls in ranks]


def finding_of(*ranks, hung=True):
    return compare(records_of(*ranks), len(ranks), hung=hung)


def test_the_odd_call_is_shown_beside_the_others():
    finding = finding_of(STEPS + "gl", STEPS + "gl", STEPS + "g7")
    assert (finding.rank.rank, finding.certain) == (2, True)
    assert finding.summary == (
        "called all_reduce of [7] at train.py:42 as collective 12, where the others called all_reduce of [1]"
    )
    assert finding.detail == (
        "Collective 12:\n"
        "  ranks 0-1  all_reduce of [1] Float at train.py:40\n"
        "  rank 2     all_reduce of [7] Float at train.py:42"
    )


UNCERTAIN = "uncertain"
EVALUATIONS = ("gl" * 3 + "b") * 3 + "gl" * 3
CASES = {
    "a tie is judged by earlier steps": ([STEPS + "gg", STEPS + "gl"], 0),
    "a tie in the first step": (["g", "b"], UNCERTAIN),
    "a tie in which both leave the pattern": ([STEPS + "b", STEPS + "7"], UNCERTAIN),
    "a call that is due every third step": ([EVALUATIONS + "b", EVALUATIONS + "g"], 1),
    "the majority beats the pattern": ([STEPS + "b", STEPS + "g", STEPS + "b"], 1),
    "a majority that missing records could overturn": (["b", "b", "g", None, None], UNCERTAIN),
    "a tie beside an aborted rank": ([STEPS + "gl", ("mismatch", None), STEPS + "g7"], 2),
    "the aborted rank is the only one that can differ": ([STEPS + "g", ("mismatch", None), STEPS + "g"], 1),
    "the survivor of two kept to the pattern": ([STEPS + "g", ("mismatch", None)], 1),
    "the survivor of two left the pattern": ([STEPS + "7", ("mismatch", None)], 0),
    "the survivor of two has no past": (["7", ("mismatch", None)], UNCERTAIN),
    "two aborted ranks": ([STEPS + "g", ("mismatch", None), ("mismatch", None)], UNCERTAIN),
    "calls that were queued behind the odd one": ([STEPS + "|" + c + "gl" * 200 for c in "g7g"], 1),
    "an old difference that did no harm": ([c + STEPS * 3 for c in "g7g"], None),
    "another shape of the same size": ([STEPS + c for c in "gGg"], None),
    "sizes that may differ": ([STEPS + c for c in "tTt"], None),
    "a rank that never came": ([STEPS + "|g", ("busy", STEPS), ("timeout", None)], 1),
    "most ranks never came": ([STEPS + "|g", ("busy", STEPS), ("busy", STEPS)], UNCERTAIN),
    "a rank that waits in another group is a victim": (["g/l/|g", "g/l|l", ("busy", "g/l")], 2),
    "a call in the wrong group": (["g/l|l", "g/l/|l", "g/l|l"], 1),
    "two ranks that wait in different groups": (["g/l|l", "g/l/|l"], UNCERTAIN),
    "all wait in the same call": ([STEPS + "|g"] * 3, None),
    "no records, and one rank that does not wait": ([("timeout", None), ("busy", None), None], 1),
    "victims that have queued more or fewer calls": (on_gpus("gl|glg", "gl", "gl|g"), 1),
    "a victim that gives no record": (on_gpus(None, "gl", "gl|g"), 1),
    "only a rank that may be a victim gives none": (on_gpus("gl|g", None, "gl|g"), UNCERTAIN),
    "all wait, and have queued more or fewer calls in two groups": (
        on_gpus("g/l/|gg/l", "g/l/|g/ll", "g/l/|gg/ll"),
        None,
    ),
    "a rank is late for one group because it waits in another that all have called": (
        on_gpus("g/l/|g", "g/l/|g/l", "g/l/|g/l"),
        None,
    ),
    "a call in the wrong group, with more queued behind it": (on_gpus("g/l|ll", "g/l/|lg", "g/l|l"), 1),
    "a rank that is stuck after a coalesced collective": (on_gpus("gc|g", "gc", "gc|g"), 1),
    "ranks that wait in a coalesced collective": (on_gpus("gc|c", "gc", "gc|c"), 1),
    "a difference late in a coalesced collective": (on_gpus("g|c", "g|C", "g|c"), 1),
    "ranks that wait in a batch of sends and receives": (on_gpus("gp|p", "gp", "gp|p"), 1),
    "ranks that have only sent and received": (on_gpus("p|p", "p", "p|p"), 1),
    "a batch that a later call has overtaken": (on_gpus("g|p|/l", "g/l", "g|r|s/l"), 1),
    "a rank that waits in a batch is a victim": (on_gpus("g|p|/l", "g/l", "g/l/|g"), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_who_is_named(name):
    ranks, expected = CASES[name]
    finding = finding_of(*ranks)
    assert (finding and (finding.rank.rank if finding.certain else UNCERTAIN)) == expected, finding


def test_being_behind_counts_only_after_a_long_wait_or_an_exit():
    assert finding_of(STEPS + "|g", ("busy", STEPS), hung=False) is None
    assert finding_of(STEPS + "|g", ("finished", STEPS), hung=False).summary.startswith("exited early")
    assert finding_of(STEPS, ("finished", STEPS), hung=False) is None


def test_nobody_is_called_absent_while_a_node_has_not_answered_or_a_rank_has_a_failure_of_its_own():
    records = records_of(STEPS + "|g", ("busy", STEPS))
    assert compare(records, 3, hung=True) is None
    records.own_failure = True
    assert compare(records, 2, hung=True) is None


def test_equal_ranks_share_one_log():
    records = records_of(*[STEPS] * 500, STEPS + "b")
    assert [len(ranks) for _, ranks in records.logs] == [500, 1]


@pytest.mark.parametrize(
    "text", [b"", b"version 2\n", b"version 1\ngroup 0 x", b"version 1\ntrace {", b"version 1\ntrace []"]
)
def test_a_file_that_cannot_be_read_is_no_record(text):
    dump = Dump.parse(text)
    assert dump is None or collectives_of(dump, 2) is None
