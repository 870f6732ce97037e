"""Kubeflow's variables, and the text of the manifests. bin/test-kubernetes runs them."""

import copy

import kubernetes_validate
import pytest
import yaml

from tests.support.agents import ROOT
from tests.support.waiting import free_port

MANIFESTS = ROOT / "deploy/kubernetes"
OLDEST_KUBERNETES = "1.33"


def documents(name):
    return list(yaml.safe_load_all((MANIFESTS / name).read_text()))


@pytest.mark.parametrize("name", sorted(path.name for path in MANIFESTS.iterdir()))
def test_a_manifest_fits_the_schema(name):
    for document in documents(name):
        assert kubernetes_validate.validate(document, OLDEST_KUBERNETES, strict=True) == OLDEST_KUBERNETES
    misspelt = copy.deepcopy(document)
    misspelt["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize("name", ["indexed-job.yaml", "elastic-job.yaml"])
def test_a_jobs_flags_agree_with_its_pod(name):
    pod = documents(name)[-1]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    *words, script = container["args"]
    flags = dict(word.split("=", 1) for word in words)
    assert (ROOT / script).exists()
    assert float(flags["--shutdown-timeout"]) < pod["terminationGracePeriodSeconds"]
    (port,) = container["ports"]
    assert (int(flags["--metrics-port"]), flags["--metrics-addr"]) == (port["containerPort"], "0.0.0.0")
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert flags["--token-file"] == mounts["token"] + "/token"
    assert flags["--checkpoint-dir"].startswith(mounts["checkpoints"] + "/")


def trainer_v2(port, index):
    return {
        "PET_NNODES": "2",
        "PET_NPROC_PER_NODE": "2",
        "PET_NODE_RANK": str(index),
        "PET_MASTER_ADDR": "localhost",
        "PET_MASTER_PORT": str(port),
    }


def pytorch_job(port, index):
    """Which also sets the workers' variables, to values that are right for one process a pod."""
    for_one_process = {
        "MASTER_ADDR": "master-0",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "RANK": str(index),
    }
    return trainer_v2(port, index) | for_one_process


def elastic_pytorch_job(port, index):
    return {
        "PET_NNODES": "2:2",
        "PET_NPROC_PER_NODE": "2",
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ENDPOINT": f"localhost:{port}",
        "PET_RDZV_CONF": "timeout=900,read_timeout=60",
        "PET_MAX_RESTARTS": "100",
    }


@pytest.mark.parametrize("variables", [trainer_v2, pytorch_job, elastic_pytorch_job])
def test_kubeflows_variables_need_no_flags(lab, variables):
    script, port = lab.script("tell('up', master=os.environ['MASTER_ADDR'])"), free_port()
    agents = [lab.start(script, env=variables(port, index)) for index in range(2)]
    assert [agent.wait() for agent in agents] == [0, 0]
    ranks = [[line["rank"] for line in agent.told("up", world=4, master="127.0.0.1")] for agent in agents]
    assert (sorted(ranks) if variables is elastic_pytorch_job else ranks) == [[0, 1], [2, 3]]


def test_only_the_elastic_jobs_pods_may_reach_its_etcd():
    policy, _, etcd = documents("etcd.yaml")
    job = documents("elastic-job.yaml")[-1]
    assert policy["spec"]["podSelector"]["matchLabels"] == etcd["spec"]["template"]["metadata"]["labels"]
    (rule,) = policy["spec"]["ingress"]
    app = job["spec"]["template"]["metadata"]["labels"]["app"]
    assert rule["from"] == [{"podSelector": {"matchLabels": {"app": app}}}]
