"""What must hold when a script refuses sizes, and when a job has a --restart-file."""

from tests.simulation.violation import Violation


class SizeChecks:
    def __init__(self, checks):
        self._checks, self._world = checks, checks.world
        self._stepped = set()  # These are the sizes at which every member has reported steps.

    def history_is_lost(self):
        self._stepped.clear()

    def job_changed(self, old, job):
        if old.phase == "ending" and job.phase != "ending":
            self._check_judgement(old, job)
        if job.round > old.round and job.phase == "running":
            self._check_restart_file(job)

    def _check_judgement(self, old, job):
        checks, end, nodes = self._checks, job.last_end, old.node_count
        crews = checks.crews.get((old.run, old.round), ())
        if not end or end.round != old.round:
            return
        if end.reason != "lost" and len(crews) == nodes and all(crew.has_told_of_steps for crew in crews):
            self._stepped.add((old.run, nodes))
        worked = {size for run, size in self._stepped if run == old.run}
        if end.refused and nodes in worked:
            raise Violation("right size", f"a failure on {nodes} nodes was free, though that size has worked")
        if (
            end.failure
            and not end.refused
            and end.failure.exitcode == 1
            and nodes in self._world.script.refuses
        ):
            staying = sum(crew.agent.is_sound for crew in crews)
            if any(size <= staying for size in worked) and not old.sizes.refused.get(nodes):
                raise Violation("right size", f"{nodes} nodes were refused at a cost, though {worked} worked")

    def _check_restart_file(self, job):
        members = [self._checks.by_id[member.id] for member in self._checks.members_of(job)]
        if job.has_restart_file and not self._world.restart_file:
            raise Violation("resumes", f"round {job.round} resumes from a file that does not exist")
        if not job.has_restart_file and any(agent.joined_with_restart_file for agent in members):
            raise Violation("resumes", f"round {job.round} starts afresh, though a member saw the file")
