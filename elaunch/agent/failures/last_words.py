"""What the agent says last about a job that did not succeed, or is held."""

import textwrap

from elaunch.rendezvous.protocol.policy.restarts import name_culprit, name_ranks
from elaunch.rendezvous.protocol.records import Job
from elaunch.text import printable


def last_words(job_id: str, job: Job) -> str:
    """Returns the closing message, with the root cause last, where a terminal leaves it in view."""
    verdict, end = job.standby.verdict if job.standby else job.verdict, job.last_end
    assert verdict
    if not end or not end.failure or end.failure.rank < 0 or verdict.outcome != "failed":
        what = "was stopped" if verdict.outcome == "stopped" else "failed"
        return printable(f"job {job_id} {what}: {verdict.why}")
    failure = end.failure
    failed = "would fail" if job.standby else "failed"
    when = "" if failure.role else f" in round {end.round}"
    lines = [f"job {job_id} {failed}{when} with status {verdict.status}: {verdict.why}"]
    others = [
        f"{name_ranks(ranks)} {what}"
        for ranks, what in ((end.followed, "failed after it"), (end.stopped, "stopped by elaunch"))
        if ranks
    ]
    if others:
        lines.append(f"other workers: {'; '.join(others)}")
    if failure.warm:
        lines.append("this round was started warm; to rule that out, run with --warm off")
    if failure.follower and job.world_size > 1:
        lines.append(
            "the cause is uncertain: every failed rank only reports trouble with a peer. Look for a rank that "
            "exited early or fell behind, or at the network, which --preflight tests"
        )
    elif failure.uncertain:
        lines.append("the cause is uncertain, so it counts against no node")
    culprit = name_culprit(failure.rank, failure.role)
    lines.append(f"root cause: {culprit} on {failure.host} (pid {failure.pid}) {failure.summary}")
    text = "\nelaunch: ".join(lines)
    if failure.detail:
        text += "\n" + textwrap.indent(failure.detail, "    ")
    return printable(text)
