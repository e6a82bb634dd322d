"""Two annotations, and the admission policies that act on them, in a real API server."""

import pytest

from tests.kubernetes.tools import Refused, container, env_of, manifest_job, mounts_of

LOCKED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
NOT_ROOT = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}


@pytest.fixture(scope="module")
def restricted(cluster, injection):
    return cluster.namespace()


@pytest.fixture(scope="module")
def privileged(cluster, injection):
    return cluster.namespace("privileged")


def pod_with(notes=None, trainer=None, metadata=None, **spec):
    notes = {"run-dir": "/data/run", "destination": "s3://bucket/run"} | (notes or {})
    annotations = {key if "/" in key else f"ckptsync/{key}": value for key, value in notes.items() if value is not None}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "mine", "annotations": annotations} | (metadata or {}),
        "spec": {
            "restartPolicy": "Never",
            "securityContext": NOT_ROOT | {"runAsUser": 1000},
            "containers": [{"name": "main", "image": "mine:1", "securityContext": LOCKED} | (trainer or {})],
        }
        | spec,
    }


def test_a_bare_pod_gets_both_containers_and_a_volume_to_share(restricted):
    pod, warnings = restricted.admit(pod_with(automountServiceAccountToken=False))

    resume, watch = pod["spec"]["initContainers"]
    assert (resume["args"], resume.get("restartPolicy")) == (["resume", "/data/run"], None)
    assert (watch["args"], watch["restartPolicy"]) == (["watch", "/data/run"], "Always")
    for each in resume, watch:
        assert mounts_of(each)["/data/run"] == mounts_of(container(pod, "main"))["/data/run"]
        assert env_of(each)["CKPTSYNC_DEST"] == "s3://bucket/run"
        assert "CKPTSYNC_STATE_DIR" in env_of(each)
        assert each["securityContext"]["runAsUser"] == 1000
    assert pod["spec"]["terminationGracePeriodSeconds"] > 30 + int(env_of(watch)["CKPTSYNC_DRAIN_TIMEOUT"])
    assert pod["metadata"]["labels"] == {"ckptsync/run": "mine"}
    assert warnings == ""


def test_ckptsync_sees_what_the_named_trainer_sees(restricted):
    key = {"secretKeyRef": {"name": "keys", "key": "id"}}
    trainer = {
        "name": "trainer",
        "image": "mine:1",
        "securityContext": LOCKED | {"runAsUser": 7, "runAsGroup": 8},
        "env": [
            {"name": "AWS_ACCESS_KEY_ID", "valueFrom": key},
            {"name": "PYTHONPATH", "value": "/code"},
            {"name": "CKPTSYNC_DRAIN_TIMEOUT", "value": "20"},
        ],
        "envFrom": [{"configMapRef": {"name": "site"}}],
        "volumeMounts": [
            {"name": "disk", "mountPath": "/opt", "subPath": "software"},
            {"name": "disk", "mountPath": "/data/", "subPath": "me"},
        ],
    }
    other = {"image": "other:1", "securityContext": LOCKED}
    pod, _ = restricted.admit(
        pod_with(
            {"container": "trainer", "secret": "store", "run-dir": "/data/run/"},
            containers=[other | {"name": "logs"}, trainer],
            initContainers=[other | {"name": "proxy", "restartPolicy": "Always"}],
            volumes=[{"name": "disk", "persistentVolumeClaim": {"claimName": "runs"}}],
        )
    )

    proxy, *injected = pod["spec"]["initContainers"]
    assert (proxy["name"], len(injected)) == ("proxy", 2)
    for each in injected:
        env = env_of(each)
        assert (env["AWS_ACCESS_KEY_ID"], env["CKPTSYNC_DRAIN_TIMEOUT"]) == (key, "20")
        assert not {"PYTHONPATH", "CKPTSYNC_STATE_DIR"} & env.keys()
        assert each["envFrom"] == [{"configMapRef": {"name": "site"}}, {"secretRef": {"name": "store"}}]
        assert trainer["volumeMounts"][1] in each["volumeMounts"]
        assert not {"/opt", "/data/run"} & mounts_of(each).keys()
        assert (each["securityContext"]["runAsUser"], each["securityContext"]["runAsGroup"]) == (7, 8)


@pytest.mark.parametrize(("mount", "volume"), [("/data/run", "disk"), ("/data/ru", "ckptsync-run")])
def test_a_run_directory_that_is_a_mount_point_keeps_its_state_elsewhere(restricted, mount, volume):
    mounts = {"volumeMounts": [{"name": "disk", "mountPath": mount}]}
    pod, _ = restricted.admit(pod_with(trainer=mounts, volumes=[{"name": "disk", "emptyDir": {}}]))

    assert mounts_of(container(pod, "ckptsync"))["/data/run"] == volume
    assert env_of(container(pod, "ckptsync"))["CKPTSYNC_STATE_DIR"] == "/var/lib/ckptsync/state"


def test_a_privileged_trainer_on_the_hosts_network_with_no_uid(privileged):
    mount = {"name": "disk", "mountPath": "/data", "mountPropagation": "Bidirectional"}
    trainer = {"securityContext": {"privileged": True}, "volumeMounts": [mount]}
    volumes = [{"name": "disk", "hostPath": {"path": "/scratch"}}]
    pod, warnings = privileged.admit(pod_with(trainer=trainer, volumes=volumes, securityContext={}, hostNetwork=True))

    sidecar = container(pod, "ckptsync")
    assert sidecar["securityContext"]["runAsUser"] == 0 and "privileged" not in sidecar["securityContext"]
    assert mount | {"mountPropagation": "HostToContainer"} in sidecar["volumeMounts"]
    assert "runs as root" in warnings


@pytest.mark.parametrize(("in_place", "policy"), [(None, "Never"), ("true", "OnFailure")])
def test_a_trainer_is_restarted_in_place_only_if_its_owner_says_that_it_can_be(restricted, in_place, policy):
    pod, warnings = restricted.admit(pod_with({"restart-in-place": in_place}, restartPolicy="OnFailure"))

    assert pod["spec"]["restartPolicy"] == policy
    assert ("restartPolicy is now Never" in warnings) == (policy == "Never")


def test_other_pods_and_a_copy_of_an_injected_one_are_left_alone(restricted):
    plain, _ = restricted.admit(pod_with({"run-dir": None, "destination": None}, restartPolicy="Always"))
    assert "initContainers" not in plain["spec"] and plain["spec"]["restartPolicy"] == "Always"

    once, _ = restricted.admit(pod_with())
    assert restricted.admit(once)[0]["spec"] == once["spec"]


def test_text_stays_text_and_a_long_name_makes_a_valid_label(restricted):
    odd = '/data/é "it\'s" $(HOME)'
    pod, _ = restricted.admit(pod_with({"run-dir": odd}, metadata={"name": "a" * 62 + "-and-more"}))

    assert container(pod, "ckptsync")["args"] == ["watch", odd.replace("$", "$$")]
    assert odd in mounts_of(container(pod, "main"))
    assert pod["metadata"]["labels"]["ckptsync/run"] == "a" * 62


def test_the_pods_of_an_indexed_job_become_a_group(namespace, injection):
    job = manifest_job("job-injected.yaml")
    del job["spec"]["podFailurePolicy"]
    job["spec"] |= {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
    job["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure"
    job["spec"]["template"]["metadata"]["annotations"]["ckptsync/nodes"] = "2"
    namespace.create(job)

    for rank, pod in enumerate(namespace.pods(2)):
        env, trainer = env_of(container(pod, "ckptsync")), container(pod, "trainer")
        assert (env["CKPTSYNC_NODES"], env["CKPTSYNC_NODE_RANK"]) == ("2", str(rank))
        assert env["CKPTSYNC_FENCE_FILE"] in trainer["livenessProbe"]["exec"]["command"][-1]
        assert mounts_of(trainer)["/var/lib/ckptsync"] == mounts_of(container(pod, "ckptsync"))["/var/lib/ckptsync"]
        assert (pod["spec"]["restartPolicy"], pod["metadata"]["labels"]["ckptsync/run"]) == ("Never", "train-injected")
    assert namespace.get("job/train-injected")["spec"]["podReplacementPolicy"] == "Failed"


def test_a_kubeflow_worker_needs_no_more_than_the_two_annotations(restricted):
    given = [{"name": "PET_NNODES", "value": "4"}, {"name": "PET_NODE_RANK", "value": "3"}]
    pod, _ = restricted.admit(pod_with(trainer={"env": given}))

    env = env_of(container(pod, "ckptsync-resume"))
    assert (env["CKPTSYNC_NODES"], env["CKPTSYNC_NODE_RANK"]) == ("4", "3")
    assert env["CKPTSYNC_JOIN_TIMEOUT"] == "5m"


def test_a_stateful_set_replaces_the_pod_of_a_trainer_that_fails(namespace, injection):
    template = pod_with(metadata={"labels": {"app": "mine"}}, restartPolicy="Always")
    spec = {
        "selector": {"matchLabels": {"app": "mine"}},
        "template": {key: template[key] for key in ("metadata", "spec")},
    }
    namespace.create({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "mine"}, "spec": spec})
    (first,) = namespace.pods()
    assert first["spec"]["restartPolicy"] == "Never"

    namespace.report(first, {"phase": "Failed"})

    (second,) = namespace.pods()
    assert second["metadata"]["uid"] != first["metadata"]["uid"]
    assert container(second, "ckptsync-resume")


INDEX = "batch.kubernetes.io/job-completion-index"
DEPLOYMENT = {"ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "mine", "uid": "1"}]}


@pytest.mark.parametrize(
    ("pod", "cause"),
    [
        (pod_with({"destination": None}), "give both annotations"),
        (pod_with({"run-dir": None, "rundir": "/data"}), "misspelt"),
        (pod_with({"run-dir": "out"}), "absolute path"),
        (pod_with({"run-dir": "/"}), "absolute path"),
        (pod_with({"run-dir": ""}), "absolute path"),
        (pod_with({"run-dir": "/data/../etc"}), "absolute path"),
        (pod_with({"destination": "bucket/run"}), "takes s3://"),
        (pod_with({"container": "absent"}), "names no container"),
        (pod_with({"restart-in-place": "yes"}), 'takes "true" or "false"'),
        (pod_with({"nodes": "two"}), "the number of pods"),
        (pod_with({"nodes": "2"}), "needs a rank"),
        (pod_with({INDEX: "1"}), "several pods have one destination"),
        (pod_with(trainer={"env": [{"name": "PET_NODE_RANK", "value": "1"}]}), "several pods have one destination"),
        (pod_with(securityContext=NOT_ROOT), "the trainer's uid"),
        (pod_with(metadata=DEPLOYMENT), "use a Job"),
    ],
)
def test_a_pod_that_ckptsync_could_not_protect_is_refused_with_the_cause(restricted, pod, cause):
    with pytest.raises(Refused, match=cause):
        restricted.admit(pod)


def test_each_pod_of_a_sweep_may_have_a_destination_of_its_own(restricted):
    trainer = {"env": [{"name": "TRIAL", "value": "1"}]}
    pod, _ = restricted.admit(pod_with({INDEX: "1", "destination": "s3://bucket/$(TRIAL)"}, trainer))

    names = list(env_of(container(pod, "ckptsync")))
    assert names.index("TRIAL") < names.index("CKPTSYNC_DEST")  # The kubelet expands only what came before.


def test_annotations_on_the_job_and_not_on_its_pods_are_refused(restricted):
    job = manifest_job("job-injected.yaml")
    job["metadata"] |= job["spec"]["template"].pop("metadata")

    with pytest.raises(Refused, match=r"move them to spec\.template"):
        restricted.create(job, dry_run=True)
