"""Kubeflow's variables, and the manifests: against the schema, and with their containers run as processes."""

import copy
import urllib.request
import uuid

import kubernetes_validate
import pytest
import yaml

from tests.support.agents import ROOT, UNTIL_DONE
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["indexed-job.yaml", "elastic-job.yaml"])
def test_the_containers_form_a_job_and_pass_their_probes(lab, etcd, name):
    pod = documents(name)[-1]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    flags = dict(word.split("=") for word in container["args"][:-2])
    assert (ROOT / container["args"][-2]).exists()
    assert float(flags["--shutdown-timeout"]) < pod["terminationGracePeriodSeconds"]
    (port,) = container["ports"]
    assert (int(flags["--metrics-port"]), flags["--metrics-addr"]) == (port["containerPort"], "0.0.0.0")
    assert flags["--token-file"] == container["volumeMounts"][0]["mountPath"] + "/token"

    (lab.folder / "token").write_text("secret")
    here = {"--token-file": "token", "--metrics-addr": "127.0.0.1", "--master-addr": "127.0.0.1"}
    flags |= here | {"--master-port": free_port(), "--rdzv-conf": "quiet_window=0.2"}
    if "--rdzv-endpoint" in flags:
        flags["--rdzv-endpoint"] = etcd.endpoint
    (variable,) = container["env"]
    field, uid = variable["valueFrom"]["fieldRef"]["fieldPath"], uuid.uuid4().hex
    script, ports, agents = lab.script(UNTIL_DONE), [free_port(), free_port()], []
    for index, metrics_port in enumerate(ports):
        words = [f"{flag}={value}" for flag, value in (flags | {"--metrics-port": metrics_port}).items()]
        env = {variable["name"]: str(index) if "completion-index" in field else uid}
        agents.append(lab.start(*words, script, env=env))

    for agent, metrics_port in zip(agents, ports, strict=True):
        agent.wait_told("up", 2, world=4)
        for probe in (container["startupProbe"]["httpGet"], container["livenessProbe"]["httpGet"]):
            assert probe["port"] == port["name"]
            with urllib.request.urlopen(
                f"http://127.0.0.1:{metrics_port}{probe['path']}", timeout=30
            ) as reply:
                assert reply.status == 200
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0, 0]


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
    assert rule["from"] == [{"podSelector": {"matchLabels": job["spec"]["template"]["metadata"]["labels"]}}]
