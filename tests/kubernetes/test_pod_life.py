"""The pods that the real Job controller makes, run as processes on MinIO, and ended in each way that pods end."""

import json
import re
import signal
import sys

import pytest

from tests.kubernetes.tools import manifest_job, run

pytestmark = pytest.mark.timeout(900)

ONLY_ON_SIGTERM = ["--steps", "1000000", "--save-every", "1000000", "--step-seconds", "0.05"]
ENDLESS = ["--steps", "1000000", "--save-every", "20", "--step-seconds", "0.05"]
SHORT = ["--steps", "100", "--save-every", "10", "--step-seconds", "0.05"]


@pytest.fixture
def ckptsync(cli, s3_bucket):
    return cli.on(s3_bucket)


@pytest.fixture
def install(namespace, s3_bucket):
    def install(args, **values):
        run = {"destination": s3_bucket.url, "credentials": {"secret": "ckptsync-credentials"}}
        namespace.install(run | {"trainer": {"args": args}} | values)

    return install


def saved(pod):
    return [int(step) for step in re.findall(r"saved step-(\d+)", pod.trainer.log)]


def start(kubelet, count=1):
    pods = kubelet.admit(count)
    kubelet.run_until(lambda: all("from step" in pod.trainer.log or pod.has_ended for pod in pods), "the trainers")
    assert all("from step" in pod.trainer.log for pod in pods)
    return pods


def restart_sidecar(kubelet, pod):
    sidecar = pod["ckptsync"]
    starts = sidecar.starts
    sidecar.kill()
    kubelet.run_until(
        lambda: sidecar.starts > starts and (sidecar.has_started or sidecar.starts > starts + 1), "a restart"
    )
    assert sidecar.starts == starts + 1
    assert pod.trainer.is_running and pod["ckptsync-resume"].starts == 1


def job_status(kubelet):
    return kubelet.namespace.get("jobs")["items"][0]["status"]


def test_a_preempted_pod_saves_and_drains_and_only_then_is_replaced_at_no_cost_in_retries(kubelet, install, ckptsync):
    install(ONLY_ON_SIGTERM, job={"backoffLimit": 0})
    (first,) = start(kubelet)
    assert "starting from step 0" in first.trainer.log
    restart_sidecar(kubelet, first)

    kubelet.evict(first)
    status = kubelet.namespace.cluster.eventually(lambda: (s := job_status(kubelet)).get("terminating") and s, "a stop")
    assert not status.get("active") and not status.get("failed")
    kubelet.run_until(lambda: first.has_ended, "the drain")

    (step,) = saved(first)
    verdict = f"safe: step-{step}.safetensors"
    assert first["ckptsync"].termination_message.startswith(verdict)
    assert verdict in ckptsync.run("status", ckptsync.dest).stdout

    (second,) = start(kubelet)
    assert f"resumed from step {step}\n" in second.trainer.log
    assert not job_status(kubelet).get("failed")
    restart_sidecar(kubelet, second)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param({"runDir": "/data"}, id="run directory is an emptyDir's mount point"),
        pytest.param(
            {"volume": {"source": {"persistentVolumeClaim": {"claimName": "kept"}}}},
            id="kept volume",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_pod_killed_in_mid_save_is_replaced_and_ends_on_the_same_weights(
    kubelet, install, ckptsync, tmp_path, values
):
    install(SHORT, **values)
    (first,) = start(kubelet)
    kubelet.run_until(lambda: saved(first), "a save")
    first.trainer.signal(signal.SIGSTOP)
    restart_sidecar(kubelet, first)
    assert first["ckptsync"].exec("ckptsync", "flush", first["ckptsync"].spec["args"][1]).returncode == 0
    step = ckptsync.json("latest")["step"]
    (whole,) = first.volume("data").glob(f"**/step-{step}.safetensors")
    whole.with_name("step-99.safetensors").write_bytes(whole.read_bytes()[:1000])
    first.kill()
    first.report()

    (second,) = start(kubelet)
    kubelet.run_until(lambda: second.has_ended, "the end of training")

    uninterrupted = run(sys.executable, "-m", "ckptsync.toy", tmp_path / "reference", *SHORT, "--step-seconds=0")
    assert f"resumed from step {step}\n" in second.trainer.log
    assert second.trainer.log.splitlines()[-1] == uninterrupted.stdout.splitlines()[-1]
    assert ckptsync.restored()["step-100.safetensors"] == (tmp_path / "reference/step-100.safetensors").read_bytes()
    kubelet.run_until(lambda: job_status(kubelet).get("succeeded"), "the Job to succeed")


def test_a_drain_that_fails_says_so_in_the_termination_message_within_the_grace_period(kubelet, install, minio):
    install(ONLY_ON_SIGTERM, drainSeconds=2)
    (pod,) = start(kubelet)

    minio.stop()
    try:
        kubelet.evict(pod)
        kubelet.run_until(lambda: pod.has_ended, "the drain")
    finally:
        minio.start()

    assert pod["ckptsync"].exit_code == 5
    assert f"NOT safe: checkpoint step-{saved(pod)[0]}.safetensors" in pod["ckptsync"].termination_message


def test_a_wrong_setting_fails_the_pod_before_the_trainer_starts(kubelet, install):
    install(SHORT, options={"settle": "soon"})
    (pod,) = kubelet.admit()

    kubelet.run_until(lambda: job_status(kubelet).get("conditions"), "the Job to fail")

    assert job_status(kubelet)["conditions"][0]["reason"] == "PodFailurePolicy"
    assert not pod.trainer.starts
    assert "CKPTSYNC_SETTLE" in pod["ckptsync-resume"].termination_message + pod["ckptsync-resume"].log


def test_when_one_node_is_replaced_the_other_restarts_and_both_resume_one_checkpoint(kubelet, install, ckptsync):
    install(ENDLESS, nodes=2, drainSeconds=5, job={"backoffLimit": 0})
    lead, follower = start(kubelet, 2)
    kubelet.run_until(lambda: "committed" in lead["ckptsync"].log, "a commit")
    restart_sidecar(kubelet, follower)

    kubelet.evict(follower)
    replacements = kubelet.admit()
    kubelet.run_until(lambda: lead.has_ended, "the other node to stop")
    assert (lead.phase, lead["ckptsync"].exit_code) == ("Failed", 4)
    step = ckptsync.json("latest")["step"]
    replacements += kubelet.admit()
    kubelet.run_until(lambda: all("from step" in pod.trainer.log for pod in replacements), "both trainers")

    assert [pod.trainer.log.splitlines()[0] for pod in replacements] == [f"resumed from step {step}"] * 2
    assert not job_status(kubelet).get("failed")


@pytest.mark.parametrize(
    "name",
    [
        "job.yaml",
        "job-injected.yaml",
        "job-wrapper.yaml",
        "jobset.yaml",
        pytest.param("kubeflow.yaml", marks=pytest.mark.slow),
    ],
)
def test_a_plain_manifest_trains_and_stores_its_last_checkpoint(kubelet, injection, ckptsync, name):
    job = json.loads(re.sub(r"s3://my-bucket/[^\"]*", ckptsync.dest, json.dumps(manifest_job(name))))
    job["spec"]["template"]["spec"]["containers"][0]["args"] = ["--steps", "3", "--step-seconds", "0"]
    kubelet.namespace.create(job)

    pods = kubelet.admit(job["spec"].get("parallelism", 1))
    kubelet.run_until(lambda: all(pod.has_ended for pod in pods), "the end of training")

    for pod in pods:
        assert [each.exit_code for each in pod.containers.values()] == [0] * len(pod.containers)
        assert (pod.sidecars or [pod.trainer])[0].termination_message.startswith("safe: step-3")
    assert ckptsync.json("latest")["step"] == 3
