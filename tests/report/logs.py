"""Event logs with chosen times, and the report's command."""

import json

from click.testing import CliRunner

from elaunch.report.command import report

EPOCH = 1_700_000_000


def run_report(*arguments):
    return CliRunner().invoke(report, [*map(str, arguments)], catch_exceptions=False).output


def summary_of(*arguments):
    return json.loads(run_report(*arguments, "--json"))


def failure(node, rank, at, summary="exited with code 1: ValueError: bad batch", detail="Traceback"):
    fields = {"node_id": node, "node": node, "pid": 77, "exitcode": 1, "time": EPOCH + at}
    return fields | {"rank": rank, "summary": summary, "detail": detail}


class Log:
    """One node's log. Times are seconds from the job's start, and `skew_s` is added to them."""

    def __init__(self, folder, node, at=0, *, id=None, skew_s=0, job_id="job", run="0000aaaa"):
        self.path = folder / f"job_{run}" / "events" / f"{id or node}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._zero = EPOCH + skew_s
        names = {"job_id": job_id, "run": run, "node": node, "node_id": id or node, "entrypoint": "train.py"}
        self.add("agent_started", at, **names, max_restarts=3, elaunch_version="0.1.0", pid=1, process="")

    def add(self, event, at, **fields):
        with self.path.open("a") as file:
            print(json.dumps({"event": event, "version": 1, "time": self._zero + at, **fields}), file=file)
        return self

    def start(self, round, at, nodes=1, workers=1):
        size = {"nodes": nodes, "world_size": nodes * workers, "first_rank": 0, "workers": workers}
        return self.add("round_started", at + 1, round=round, sealed_at=self._zero + at, warm=False, **size)

    def stop(self, round, at, told=None, beats=None, sections=None):
        """`beats` is the first and the last, each as (step, time)."""
        activity = self._activity(beats) | {"sections": sections or {}}
        times = {"told_at": told and self._zero + told, "exited_at": self._zero + at}
        outcome = "stopped" if told else "succeeded"
        return self.add("workers_stopped", at, round=round, outcome=outcome, activity=activity, **times)

    def alive(self, round, at, beats=None):
        return self.add("alive", at, round=round, activity=self._activity(beats))

    def judge(self, round, at, failure=None, reason="failure", detail=""):
        detail = f"rank {failure['rank']} on {failure['node']} {failure['summary']}" if failure else detail
        fields = {"reason": reason, "detail": detail, "charged": bool(failure), "failure": failure}
        return self.add("round_ended", at, round=round, **fields)

    def notice(self, kind, round, at, summary, host=None):
        return self.add(
            "notice", at, name=f"elaunch.{kind}", round=round, metadata={"summary": summary, "host": host}
        )

    def end(self, at, verdict="succeeded", status=0, why="", **statuses):
        return self.add("agent_ended", at, verdict=verdict, status=status, why=why, **statuses)

    def steps(self, round, start, end, step, step_s):
        """Steps from this one on, in spans of 10 s, with a save every 100 s."""
        spans = [
            [self._zero + at, self._zero + at + 10, step + int((at + 10 - start) / step_s), step_s]
            for at in range(start, end, 10)
        ]
        saves = [self._zero + at for at in range(start + 100, end, 100)]
        return self.add("steps", end, round=round, spans=spans, saves=saves)

    def _activity(self, beats):
        if not beats:
            return {}
        first, last = ([step, self._zero + at] for step, at in beats)
        return {"first_beat_at": first[1], "last_beat_at": last[1], "early_step": first, "last_step": last}


def training(folder, section="evaluation"):
    """A run with a crash and a resize, another training's run, and a day later the first one's second run."""
    sections = {section: {"calls": 4, "total_s": 120, "longest_s": 45}}
    log = Log(folder, "ash", run="00000001")
    log.start(0, 0, workers=8).steps(0, 20, 1000, 0, 0.5).stop(
        0, 1010, 1001, [(0, 20), (1960, 1000)], sections
    )
    log.judge(0, 1010, failure("ash", 3, 1000)).start(1, 1020, workers=8).steps(1, 1040, 2000, 1900, 0.5)
    log.stop(1, 2010, 2001, [(1900, 1040), (3820, 2000)], sections).judge(
        1, 2010, None, "lost", "node birch left"
    )
    log.start(2, 2020, workers=4).steps(2, 2040, 3200, 3800, 1.0)
    log.stop(2, 3239, 3201, [(3800, 2040), (4960, 3200)], sections)
    log.end(3240, "stopped", 75, "its time is up", checkpoint={"stored_step": 4960, "folder": "/saved/a"})
    other = Log(folder, "ash", 40_000, run="00000002").start(0, 40_000).steps(0, 40_020, 40_100, 0, 9.0)
    other.stop(0, 40_100).end(40_101, checkpoint={"stored_step": 8, "folder": "/saved/b"})
    log = Log(folder, "ash", 90_000, run="00000003").start(0, 90_000, workers=4)
    log.steps(0, 90_020, 91_070, 4960, 0.5).stop(0, 91_079, None, [(4960, 90_020), (7060, 91_070)], sections)
    log.end(91_080, checkpoint={"stored_step": 7060, "folder": "/saved/a"})


def big_job(folder, nodes=200):
    """Eight hours with a crash, a hang, a lost node and its replacement."""
    trace = 'Traceback (most recent call last):\n  File "train.py", line 88, in step\n    loss.backward()\n'
    crash = failure(
        "gpu-17", 139, 7000, "exited with code 1: RuntimeError: ECC error", f"{trace}RuntimeError: ECC error"
    )
    hang = failure("gpu-142", 1140, 15_000, "hung at loader.py:41", 'File "loader.py", line 41 in fetch')
    for number in range(nodes):
        log = Log(folder, f"gpu-{number}", number / 4)
        log.start(0, 120, nodes, 8).stop(0, 7030, 7001, [(0, 400), (6600, 7000)]).judge(0, 7031, crash)
        log.start(1, 7032, nodes, 8).stop(1, 15_630, 15_600, [(6000, 7200), (13_800, 15_000)])
        log.judge(1, 15_631, hang).start(2, 15_632, nodes, 8)
        if number == 63:
            log.alive(2, 20_995)
            log = Log(folder, "gpu-63", 21_900, id="gpu-63-again")
        else:
            log.stop(2, 21_030, 21_006, [(13_500, 15_800), (18_700, 21_000)])
        log.judge(
            2, 21_900 if number == 63 else 21_031, reason="lost", detail="node gpu-63 stopped answering"
        )
        log.start(3, 21_910, nodes, 8).stop(3, 28_800, None, [(18_000, 22_150), (24_640, 28_790)]).end(28_801)
        if number == 0:
            log.notice("straggler", 1, 11_000, "rank 770 on gpu-96 is steadily slower", "gpu-96")
