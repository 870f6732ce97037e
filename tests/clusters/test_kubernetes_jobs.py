"""The manifests of deploy/ as they ship, under Kubernetes' real controllers. Run with bin/test-kubernetes.

The test's image has a lighter script in the example's place. Its sums are exact, so any world size gives one result.
"""

import contextlib
import re
import signal
import subprocess
import sys
import uuid

import pytest

from tests.clusters.control_plane import ControlPlane
from tests.clusters.kubelet import Kubelets
from tests.support.agents import ROOT, Lab
from tests.support.network import Network

pytestmark = [pytest.mark.optin, pytest.mark.timeout(600)]

MANIFESTS = {"train": ["indexed-job.yaml"], "elastic": ["etcd.yaml", "elastic-job.yaml"]}
SCRIPT = "examples/elastic_ddp.py"
TRAINING = """
    import numpy as np
    from elaunch.collectives import Group
    from elaunch.training import ElasticSampler, steps

    group, weights, sampler = Group.from_env(), np.zeros(4, np.int64), ElasticSampler(4096, batch_size=48, seed=0)
    for done, step in enumerate(steps(1500, weights=weights)):
        if not done:
            tell("up", step=step - 1)
        samples = np.array(sampler.indices(step))
        sampler.weight  # A sum needs no factor.
        weights[:] = (weights * 31 + group.all_reduce((samples[:, None] ** np.arange(4)).sum(0))) % 1_000_003
        if RANK == 1 and (os.path.exists("bug") or (os.path.exists("bug once") and not ROUND)):
            raise ValueError("bad batch")
        if RANK == 0:
            tell("step", step=step)
        if not os.path.exists("hurry"):
            time.sleep(0.4)
    tell("trained", weights=weights.tolist())
    if RANK == 0 and os.path.exists("evaluates"):
        wait_for("evaluated")
"""
# The example itself, with fewer and slower steps.
EXAMPLE = f"""
    import runpy
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def pace(*_):
        tell("step")
        time.sleep(0 if os.path.exists("hurry") else 0.4)

    register_optimizer_step_post_hook(pace)
    sys.argv[1:] = ["--steps=400"]
    left = runpy.run_path({str(ROOT / SCRIPT)!r}, run_name="__main__")
    tell("trained", weights=[each.tolist() for each in left["network"].parameters()])
"""
GET = """
import sys
from urllib.request import ProxyHandler, build_opener
print(build_opener(ProxyHandler({})).open(sys.argv[1]).read().decode())
"""


class Cluster(Kubelets):
    """One Job, as its user sees it."""

    def kubectl(self, *arguments, **options):
        self.plane.kubectl(f"--namespace={self.namespace}", *arguments, **options)

    def apply(self, name, script=TRAINING):
        self.name = name
        (self.lab.folder / "examples").mkdir()
        self.lab.script(script, SCRIPT)
        self.kubectl(
            *("create", "secret", "generic", "elaunch-token", "--from-file=token=/dev/stdin"),
            text=uuid.uuid4().hex,
        )
        files = ["lost-pods.yaml", *MANIFESTS[name]]
        self.kubectl("apply", *(f"--filename={ROOT / 'deploy/kubernetes' / file}" for file in files))

    def resize(self, size):
        patch = f'{{"spec": {{"parallelism": {size}, "completions": {size}}}}}'
        self.kubectl("patch", "job", self.name, "--patch", patch)

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        self.plane.call("POST", f"{self.path}/pods/{pod.name}/eviction", eviction)

    def started(self, index=None):
        return [p for p in self.pods if p.app == self.name and p.agent and index in (None, p.index)]

    def pod(self, index):
        return self.started(index)[-1]

    def told(self, what, **facts):
        return [line for pod in self.started() for line in pod.agent.told(what, **facts)]

    def wait_running(self, nodes, after=None):
        """Returns what rank 0 told as it began a round of that size, later than the round of `after`."""

        def began():
            assert not self.outcome(), self.status()
            lines = self.told("up", rank=0, world=2 * nodes)
            return [line for line in lines if not after or line["at"] > after["at"]]

        return self.wait(began, f"a round of {nodes} nodes", 240)[0]

    def wait_steps(self, after, count=3):
        """A round that is stopped during its first step has not yet asked whether to save."""
        self.wait(lambda: self.told("step", step=after["step"] + count), "some steps")

    def wait_safe(self, pod, after):
        """Returns a step that is safe in memory, and well past what the round began with or first stored."""

        def safe():
            found = re.search(r'checkpoint_step\{.*place="memory".*\} (\d+)', self.get(pod, "/metrics"))
            return found and int(found[1]) > after["step"] + 5 and int(found[1])

        self.wait_steps(after, 8)
        return self.wait(safe, "a safe checkpoint")

    def get(self, pod, path):
        """Asks from outside the pod, as a probe does."""
        (port,) = pod.record["spec"]["containers"][0]["ports"]
        url = f"http://{self.network.address[pod.host]}:{port['containerPort']}{path}"
        command = [*self.network.on("prober"), sys.executable, "-c", GET, url]
        return subprocess.check_output(command, text=True, timeout=30)

    def status(self):
        return self.plane.call("GET", f"/apis/batch/v1/namespaces/{self.namespace}/jobs/{self.name}")[
            "status"
        ]

    def outcome(self):
        conditions = self.status().get("conditions", ())
        return next(
            ((c["type"], c["reason"]) for c in conditions if c["type"] in ("Complete", "Failed")), None
        )

    def finish(self, weights, counted=0, restarts=0):
        """Lets the training end. `counted` pods were charged to the Job, and `restarts` to elaunch."""
        assert self.status().get("failed", 0) == counted
        self.lab.touch("hurry")
        assert self.wait(self.outcome, "the end of the Job", 240) == ("Complete", "SuccessPolicy")
        results = self.told("trained")
        assert results and all(
            line["weights"] == weights and line["restarts"] == restarts for line in results
        )


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane


@pytest.fixture
def cluster(plane, lab):
    namespace = f"test-{uuid.uuid4().hex[:8]}"
    plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
    with (
        Network([*(f"pod{number}" for number in range(14)), "prober"]) as network,
        contextlib.closing(Cluster(plane, namespace, lab, network)) as cluster,
    ):
        yield cluster


def undisturbed(folder, script, workers):
    with contextlib.closing(Lab(folder)) as lab:
        lab.touch("hurry")
        return lab.run(f"--nproc-per-node={workers}", lab.script(script)).told("trained")[0]["weights"]


@pytest.fixture(scope="module")
def weights(plane, tmp_path_factory):
    return undisturbed(tmp_path_factory.mktemp("undisturbed"), TRAINING, 1)


def assert_no_step_was_repeated(cluster):
    assert sorted(line["step"] for line in cluster.told("step")) == list(range(1, 1501))


def test_the_example_passes_its_probes_and_resumes_after_an_eviction(cluster, tmp_path_factory):
    expected = undisturbed(tmp_path_factory.mktemp("undisturbed"), EXAMPLE, 4)
    cluster.apply("train", EXAMPLE)
    cluster.wait(lambda: len(cluster.told("step", rank=0)) > 5, "some steps")
    for pod in cluster.started():
        (container,) = pod.record["spec"]["containers"]
        for probe in (container["startupProbe"]["httpGet"], container["livenessProbe"]["httpGet"]):
            assert probe["port"] == container["ports"][0]["name"]
            assert cluster.get(pod, probe["path"])
    cluster.evict(cluster.pod(1))
    cluster.wait(lambda: cluster.told("step", round=1), "the next round")
    cluster.finish(expected)
    assert len(cluster.told("step", rank=0)) == 400
    assert list(cluster.lab.folder.glob("checkpoints/train/step-*400-*"))
    assert list(cluster.lab.folder.glob("checkpoints/train-logs/*/result.json"))


def test_resizing_and_evicting_repeat_no_step(cluster, weights):
    cluster.apply("elastic")
    running = cluster.wait_running(4)
    for size in (2, 3):
        cluster.wait_steps(running)
        cluster.resize(size)
        running = cluster.wait_running(size, running)
    cluster.wait_steps(running)
    cluster.evict(cluster.pod(0))
    running = cluster.wait_running(2, running)
    cluster.wait_running(3, running)
    assert [len(cluster.started(index)) for index in range(4)] == [2, 1, 2, 1]
    cluster.finish(weights)
    assert_no_step_was_repeated(cluster)


def test_pods_that_their_node_has_ended_are_replaced(cluster, weights):
    cluster.apply("elastic")
    running = cluster.wait_running(4)
    # Under cgroup v2, one worker's lack of memory kills the whole container. CRI-O says -1 for "unknown".
    ends = [(255, "Unknown"), (128, "StartError"), (137, "OOMKilled"), (-1, "Error")]
    for index, end in enumerate(ends):
        safe = cluster.wait_safe(cluster.pod(index), running)
        cluster.end(cluster.pod(index), *end)
        running = cluster.wait_running(3, running)
        assert running["step"] >= safe
        running = cluster.wait_running(4, running)
    cluster.finish(weights, counted=4)


@pytest.mark.parametrize(("name", "nodes"), [("train", 2), ("elastic", 4)])
def test_pod_0_is_replaced_when_its_node_dies(cluster, weights, name, nodes):
    cluster.apply(name)
    running = cluster.wait_running(nodes)
    safe = cluster.wait_safe(pod := cluster.pod(0), running)
    cluster.power_off(pod)
    skip_grace_period(cluster, pod)
    assert cluster.wait_running(nodes, running)["step"] >= safe
    (marker,) = (each for each in cluster.pods if each.app == "lost-pods")
    assert re.findall(r"marked (\S+)", marker.agent.stdout) == [pod.name]
    cluster.finish(weights)


@pytest.mark.parametrize("index", [0, 1])
def test_a_pod_that_outlives_its_kubelet_trains_on_beside_its_replacement(cluster, weights, index):
    cluster.apply("train")
    running = cluster.wait_running(2)
    (pod := cluster.pod(index)).has_kubelet = False
    skip_grace_period(cluster, pod)
    cluster.wait(lambda: cluster.pod(index) is not pod, "the replacement")
    cluster.wait(lambda: "spare" in cluster.pod(index).agent.stderr, "it to wait as a spare")
    assert cluster.told("up", rank=0) == [running]
    pod.signal(signal.SIGTERM)  # The kubelet is back.
    cluster.wait_running(2, running)
    cluster.finish(weights)
    assert_no_step_was_repeated(cluster)


def skip_grace_period(cluster, pod):
    """Waits for Kubernetes to delete the pod of a silent node, and brings forward the end of its 120 s."""
    cluster.wait(lambda: "deletionTimestamp" in pod.record["metadata"], "the pod's deletion")
    assert pod.record["status"]["phase"] == "Running" and cluster.pod(pod.index) is pod
    cluster.kubectl("delete", "pod", pod.name, "--grace-period=1", "--wait=false")


def test_pod_0_and_then_each_pod_in_turn_can_be_lost_without_etcd(cluster, weights):
    """The coordinator moves, and a replacement knows only the name of pod 0."""
    cluster.apply("train")
    running = cluster.wait_running(2)
    cluster.lab.touch("bug once")
    running = cluster.wait_running(2, running)
    cluster.wait_steps(running)
    cluster.evict(cluster.pod(0))
    running = cluster.wait_running(2, before := running)
    assert running["step"] == max(line["step"] for line in cluster.told("step", round=before["round"]))
    for index in (1, 0):
        safe = cluster.wait_safe(cluster.pod(index), running)
        cluster.end(cluster.pod(index), 137, "OOMKilled")
        running = cluster.wait_running(2, running)
        assert running["step"] >= safe
    assert [len(cluster.started(index)) for index in range(2)] == [3, 2]
    cluster.finish(weights, counted=2, restarts=1)


def test_a_job_goes_on_after_its_time_limit(cluster, weights):
    cluster.lab.env["PET_TIME_LIMIT"] = "120"  # Of these, 100 s are --shutdown-timeout.
    cluster.apply("train")
    running = cluster.wait_running(2)
    del cluster.lab.env["PET_TIME_LIMIT"]
    cluster.wait_running(2, running)
    assert [pod.status for pod in cluster.started()] == [75, 75, None, None]
    cluster.finish(weights)
    assert_no_step_was_repeated(cluster)


@pytest.mark.parametrize(("name", "nodes"), [("train", 2), ("elastic", 4)])
def test_a_job_that_has_spent_its_restarts_fails(cluster, name, nodes):
    cluster.apply(name)
    cluster.wait_running(nodes)
    cluster.lab.touch("bug")
    assert cluster.wait(cluster.outcome, "the end of the Job") == ("Failed", "PodFailurePolicy")
    assert len(cluster.started()) == nodes
    failed = [pod for pod in cluster.started() if pod.status == 1]
    assert failed and all("ValueError: bad batch" in pod.agent.stderr for pod in failed)


def test_no_pod_succeeds_while_another_may_need_replacing(cluster, weights):
    cluster.lab.touch("evaluates")
    cluster.apply("elastic")
    cluster.wait_running(4)
    cluster.lab.touch("hurry")
    cluster.wait(lambda: len(cluster.told("trained")) == 8, "all but rank 0 to finish")
    (busy,) = (pod for pod in cluster.started() if pod.agent.told("trained", rank=0))
    cluster.evict(idle := next(pod for pod in cluster.started() if pod is not busy))
    cluster.wait(lambda: idle.status is not None, "the evicted pod's end")
    cluster.end(busy, 75, "Error")
    cluster.wait(lambda: len(cluster.started()) == 6, "both replacements")
    assert not cluster.outcome() and not cluster.status().get("succeeded")
    cluster.lab.touch("evaluated")
    cluster.finish(weights)


def test_a_job_completes_although_a_pod_never_gets_to_run(cluster, weights):
    cluster.holds_back = lambda pod: pod.index == 3
    cluster.apply("elastic")
    cluster.wait_running(3)
    cluster.finish(weights)
