"""The chart, as a real API server admits it and a real Job controller acts on it."""

import json
import shutil

import pytest

from tests.kubernetes.tools import CHART, DEPLOY, Refused, container, env_of, manifest_job, mounts_of, only, render

RUN = {"destination": "s3://bucket/run"}


def ours(pod):
    return [container(pod, "ckptsync-resume"), container(pod, "ckptsync")]


def test_a_destination_is_enough_for_a_pod_that_resumes_then_watches_then_trains(namespace):
    notes = namespace.install(RUN)
    (pod,) = namespace.pods()

    resume, watch = pod["spec"]["initContainers"]
    assert (resume["args"], resume.get("restartPolicy")) == (["resume", "/data/run"], None)
    assert (watch["args"], watch["restartPolicy"]) == (["watch", "/data/run"], "Always")
    assert watch["startupProbe"]["httpGet"]["path"] == "/readyz"
    assert "readinessProbe" not in watch
    assert pod["spec"]["restartPolicy"] == "Never"
    assert pod["spec"]["terminationGracePeriodSeconds"] > 60 + int(env_of(watch)["CKPTSYNC_DRAIN_TIMEOUT"])
    assert "livenessProbe" not in container(pod, "trainer")
    assert "toy" in notes


def test_the_users_own_trainer(namespace):
    trainer = {
        "image": "mine:1",
        "command": ["python", "train.py", "--out=$(RUN_DIR)"],
        "securityContext": {"runAsUser": 1234, "runAsGroup": 99},
        "resources": {"limits": {"nvidia.com/gpu": 8}},
        "volumeMounts": [{"name": "corpus", "mountPath": "/dev/shm"}],
    }
    namespace.install(
        RUN
        | {
            "trainer": trainer,
            "runDir": "/out/",
            "volume": {"mountPath": "/out", "source": {"persistentVolumeClaim": {"claimName": "runs"}}},
            "options": {"keep-every": 1000000, "exclude": ["*.bak", "$(HOME)"], "single-writer": True},
            "env": [{"name": "CKPTSYNC_DRAIN_TIMEOUT", "value": "5"}],
            "pod": {
                "spec": {"nodeSelector": {"pool": "spot"}},
                "volumes": [{"name": "corpus", "emptyDir": {}}],
            },
        }
    )
    (pod,) = namespace.pods()

    assert container(pod, "trainer")["command"] == trainer["command"]
    assert "args" not in container(pod, "trainer")
    assert pod["spec"]["nodeSelector"] == {"pool": "spot"}
    assert {"name": "data", "persistentVolumeClaim": {"claimName": "runs"}} in pod["spec"]["volumes"]
    for each in ours(pod):
        env = env_of(each)
        assert (each["securityContext"]["runAsUser"], each["securityContext"]["runAsGroup"]) == (1234, 99)
        assert env["CKPTSYNC_STATE_DIR"].startswith("/var/lib/ckptsync/") and "/var/lib/ckptsync" in mounts_of(each)
        assert (env["CKPTSYNC_KEEP_EVERY"], env["CKPTSYNC_SINGLE_WRITER"]) == ("1000000", "true")
        assert (env["CKPTSYNC_EXCLUDE"], env["CKPTSYNC_DRAIN_TIMEOUT"]) == ("*.bak\n$$(HOME)", "5")


def test_each_clouds_identity_and_a_secret(namespace):
    credentials = {
        "secret": "keys",
        "aws": {"roleArn": "arn:aws:iam::111122223333:role/train"},
        "gcp": {"serviceAccount": "train@project.example", "keySecret": "google-key"},
        "azure": {"storageAccount": "account", "clientId": "client", "tenantId": "tenant"},
    }
    namespace.install(RUN | {"credentials": credentials})
    (pod,) = namespace.pods()

    annotations = namespace.get(f"serviceaccount/{pod['spec']['serviceAccountName']}")["metadata"]["annotations"]
    assert annotations["eks.amazonaws.com/role-arn"] == credentials["aws"]["roleArn"]
    assert annotations["iam.gke.io/gcp-service-account"] == "train@project.example"
    assert annotations["azure.workload.identity/client-id"] == "client"
    assert pod["metadata"]["labels"]["azure.workload.identity/use"] == "true"
    for each in ours(pod):
        assert each["envFrom"] == [{"secretRef": {"name": "keys"}}]
        assert env_of(each)["AZURE_STORAGE_ACCOUNT"] == "account"
        assert (
            mounts_of(each)[env_of(each)["GOOGLE_APPLICATION_CREDENTIALS"].removesuffix("/key.json")] == "ckptsync-key"
        )
    trainer = container(pod, "trainer")
    assert "envFrom" not in trainer and "ckptsync-key" not in mounts_of(trainer).values()


def test_several_nodes_can_find_node_0(namespace):
    namespace.install(RUN | {"nodes": 3})
    first, *_ = pods = namespace.pods(3)

    service = namespace.get("service/train")
    for pod in pods:
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert env_of(container(pod, "trainer"))["PET_MASTER_ADDR"] == "{hostname}.{subdomain}".format(**first["spec"])
        assert [env_of(each)["CKPTSYNC_NODES"] for each in ours(pod)] == ["3", "3"]


def test_wrong_settings_fail_the_job_at_once(namespace):
    namespace.install(RUN)
    (pod,) = namespace.pods()

    failed = {"name": "ckptsync-resume", "state": {"terminated": {"exitCode": 2}}}
    namespace.report(pod, {"phase": "Failed", "initContainerStatuses": [failed]})

    conditions = namespace.cluster.eventually(lambda: namespace.get("job/train")["status"].get("conditions"), "an end")
    assert conditions[0]["reason"] == "PodFailurePolicy"


def test_an_upgrade_never_starts_a_second_job_beside_the_first(namespace):
    namespace.install(RUN)
    namespace.install(RUN | {"dashboard": {"enabled": True}})

    with pytest.raises(Refused, match="kubectl delete job train"):
        namespace.install(RUN | {"drainSeconds": 10})

    namespace.kubectl("delete", "job/train")
    namespace.install(RUN | {"drainSeconds": 10})
    assert namespace.get("job/train")["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 85


def test_another_chart_includes_the_templates_as_the_manual_shows(namespace, tmp_path):
    manual = (DEPLOY.parent / "docs/kubernetes.md").read_text()
    (example,) = (block for block in manual.split("```") if ".Subcharts.ckptsync" in block and "kind: Job" in block)
    shutil.copytree(CHART, tmp_path / "charts/ckptsync")
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: mine, version: 1.0.0}")
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/job.yaml").write_text(example.removeprefix("yaml"))

    namespace.install({"ckptsync": RUN | {"job": {"enabled": False}}}, chart=tmp_path)
    (pod,) = namespace.pods()

    assert [env_of(each)["CKPTSYNC_DEST"] for each in ours(pod)] == [RUN["destination"]] * 2
    assert mounts_of(pod["spec"]["containers"][0])["/data"] == mounts_of(container(pod, "ckptsync"))["/data"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"destination": ""}, "give the run a destination"),
        ({"destination": "bucket/run"}, "/destination"),
        ({"destinaton": "s3://bucket"}, "destinaton"),
        ({"nodes": 0}, "/nodes"),
        ({"options": {"keep-lats": 3}}, "keep-lats"),
        ({"runDir": "/database/run"}, "not on the volume"),
        ({"runDir": "/data/../run"}, "not on the volume"),
        ({"trainer": {"volumeMounts": [{"name": "fast", "mountPath": "/data/run/saves"}]}}, "holds part of runDir"),
        ({"trainer": {"volumeMounts": [{"name": "fast", "mountPath": "/data/run"}]}}, "holds part of runDir"),
        ({"pod": {"securityContext": None}}, "the trainer's uid"),
        ({"pod": {"spec": {"restartPolicy": "OnFailure"}}}, "pod.spec.restartPolicy cannot be set"),
        ({"serviceAccount": {"create": False}, "credentials": {"aws": {"roleArn": "arn:x"}}}, "annotate your own"),
        ({"prometheusRule": {"enabled": True, "overrides": {"Lag": {"above": 1}}}}, "no alert Lag"),
    ],
)
def test_values_that_cannot_work_are_refused(values, cause):
    with pytest.raises(Refused, match=cause):
        render(RUN | values)


def test_the_options_and_variables_are_the_settings():
    """ckptsync ignores a variable that it does not know, so nothing else would notice a renamed one."""
    from ckptsync.settings import Settings, names_in

    options = json.loads((CHART / "values.schema.json").read_text())["properties"]["options"]["propertyNames"]["enum"]
    group = RUN | {"nodes": 2, "runDir": "/data", "options": dict.fromkeys(options, "1")}
    pods = [only(render(group), "Job")["spec"]["template"]]
    pods += [manifest_job(path.name)["spec"]["template"] for path in DEPLOY.glob("kubernetes/*.yaml")]

    containers = [each for pod in pods for each in pod["spec"].get("initContainers", pod["spec"]["containers"])]
    names = {name.removeprefix("CKPTSYNC_").lower() for each in containers for name in env_of(each)}
    of_run = {"requeue", "restarts", "stall_timeout", "stop_if_unhealthy", "grace"}
    assert set(names_in(Settings)) - names - of_run == {"given", "no_sign_request", "resume", "take_over"}
    assert names - {*names_in(Settings), "config"} == set()
