"""The docs' trial on a real control plane. No container runs: the tests report how each ended."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.docker.control_plane import NODE, ControlPlane, eventually
from tests.docker.helm import CHART
from tests.support.commands import ROOT
from tests.support.pages import code_blocks

pytestmark = pytest.mark.containers

RELEASES = ["server", "helper", *(f"site-{number}" for number in range(5))]
EVICTED = {"type": "DisruptionTarget", "status": "True"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        plane.start()
        for number in range(len(RELEASES)):
            plane.add_volume(f"disk-{number}")
        (plane.folder / "docker").symlink_to(ROOT / "docker")
        trial, _ = code_blocks("kubernetes.md", "sh")
        plane.run("env", "IMAGE=localhost/fedthorn", "sh", "-ec", trial)
        yield plane


def name(thing):
    return thing["metadata"]["name"]


def waiting_pods(cluster, release):
    return [pod for pod in cluster.get("pods", release) if pod["status"]["phase"] == "Pending"]


def scheduled_pod(cluster, release):
    (pod,) = eventually(
        lambda: [pod for pod in waiting_pods(cluster, release) if "nodeName" in pod["spec"]]
    )
    return pod


def exits(cluster, release, status, *conditions):
    """Gives the pod. It ended an hour ago, so that the Job's pause before a restart is over."""
    pod, ended = scheduled_pod(cluster, release), datetime.now(UTC) - timedelta(hours=1)
    state = {"terminated": {"exitCode": status, "finishedAt": f"{ended:%FT%TZ}"}}
    cluster.report(
        pod,
        phase="Failed" if status else "Succeeded",
        containerStatuses=[{"name": pod["spec"]["containers"][0]["name"], "state": state}],
        conditions=list(conditions) or pod["status"]["conditions"],
    )
    return pod


def job_status(cluster, release):
    (job,) = cluster.get("jobs", release)
    return job["status"]


def outcome(cluster, release):
    def endings():
        conditions = job_status(cluster, release).get("conditions", [])
        return {one["type"] for one in conditions} & {"Complete", "Failed"}

    return eventually(endings).pop()


def upgrade(cluster, release, *options):
    cluster.run("helm", "upgrade", release, CHART, "--reuse-values", *options)


def test_a_restricted_namespace_admits_each_partys_pod_which_mounts_only_its_own_secrets(cluster):
    stored = {name(secret): secret["data"] for secret in cluster.get("secrets")}
    for release in RELEASES:
        volumes = scheduled_pod(cluster, release)["spec"]["volumes"]
        mounted = {one["secret"]["secretName"] for one in volumes if "secret" in one}
        assert mounted == {one for one in stored if one.startswith(f"{release}-")}
        assert "kit.json" in stored[f"{release}-kit"]
    (service,) = cluster.get("services")
    labels = scheduled_pod(cluster, "server")["metadata"]["labels"]
    assert name(service) == "server" and service["spec"]["selector"].items() <= labels.items()


@pytest.mark.parametrize(
    "values",
    [
        {"role": "server", "metrics": True, "listen": "::", "service": {"type": "LoadBalancer"}},
        {"role": "server", "service": {"type": "NodePort", "port": 30092}, "idle": True},
        {"role": "site", "key": "key", "dataClaim": "ward", "kitFiles": ["/data/weights"]},
    ],
)
def test_it_admits_the_other_values_too_but_not_root(cluster, values):
    values = json.dumps(values | {"kit": "kit", "image": "fedthorn"})
    render = ["helm", "template", "other", CHART, "--values=-"]
    create = ["kubectl", "create", "--dry-run=server", "--validate=strict", "--filename=-"]
    cluster.run(*create, stdin=cluster.run(*render, stdin=values))
    as_root = cluster.run(*render, "--set=podSecurityContext.runAsUser=0", stdin=values)
    assert "would violate PodSecurity" in cluster.attempt(*create, stdin=as_root).stderr


def test_a_failure_and_an_eviction_bring_a_new_pod_and_the_runs_end_does_not(cluster):
    pods = [exits(cluster, "site-0", 143, EVICTED), exits(cluster, "site-0", 1)]
    pods.append(exits(cluster, "site-0", 0))
    assert outcome(cluster, "site-0") == "Complete"
    assert job_status(cluster, "site-0")["failed"] == 1  # the eviction is not counted
    upgrade(cluster, "site-0")
    assert outcome(cluster, "site-0") == "Complete"
    assert sorted(map(name, cluster.get("pods", "site-0"))) == sorted(map(name, pods))


def test_bad_input_is_not_tried_again_until_the_operator_asks(cluster):
    refused = exits(cluster, "site-1", 2)
    assert outcome(cluster, "site-1") == "Failed" and not waiting_pods(cluster, "site-1")
    cluster.run("kubectl", "delete", "job", "--selector=app.kubernetes.io/instance=site-1")
    upgrade(cluster, "site-1")
    assert name(scheduled_pod(cluster, "site-1")) != name(refused)


def test_in_an_upgrade_the_new_pod_waits_for_the_old_one(cluster):
    old = scheduled_pod(cluster, "site-2")
    cluster.report(old, phase="Running")
    upgrade(cluster, "site-2", "--set=run=second")

    def conditions():
        return [one["status"].get("conditions") for one in waiting_pods(cluster, "site-2")]

    eventually(lambda: any(conditions()))
    assert "anti-affinity" in conditions()[0][0]["message"]
    eventually(lambda: any("deletionTimestamp" in one["metadata"] for one in cluster.get("pods")))
    cluster.run("kubectl", "delete", "pod", name(old), "--force")
    new = scheduled_pod(cluster, "site-2")["spec"]
    assert new["nodeName"] == NODE and "/work/runs/second" in new["containers"][0]["args"]


def test_the_privacy_counts_claim_outlasts_the_release_and_serves_the_next(cluster):
    exits(cluster, "site-3", 0)
    (claim,) = cluster.get("pvc", "site-3")
    cluster.run("helm", "uninstall", "site-3")
    eventually(lambda: not cluster.get("pods", "site-3"))
    cluster.run("helm", "install", "site-3", CHART, "--set=role=site,kit=site-3-kit,image=fedthorn")
    (kept,) = cluster.get("pvc", "site-3")
    assert kept["metadata"]["uid"] == claim["metadata"]["uid"]
    assert "deletionTimestamp" not in kept["metadata"]
    volumes = scheduled_pod(cluster, "site-3")["spec"]["volumes"]
    assert {"name": "work", "persistentVolumeClaim": {"claimName": name(claim)}} in volumes


def test_the_pages_commands_find_the_idle_pod(cluster):
    _, fetch = code_blocks("kubernetes.md", "sh")
    make_idle, *find, _ = fetch.replace("server", "site-4").splitlines()
    exits(cluster, "site-4", 0)
    cluster.run("sh", "-ec", make_idle)
    pod = scheduled_pod(cluster, "site-4")
    assert "args" not in pod["spec"]["containers"][0]
    cluster.report(pod, phase="Running", conditions=[{"type": "Ready", "status": "True"}])
    assert "condition met" in cluster.run("sh", "-ec", "\n".join(find))
