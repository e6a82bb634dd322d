import pytest

from tests.kubernetes.cluster import Cluster
from tests.kubernetes.kubelet import Kubelet
from tests.kubernetes.tools import manifest_job


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def namespace(cluster):
    """It enforces the `restricted` pod security standard."""
    return cluster.namespace()


@pytest.fixture(scope="session")
def injection(cluster):
    namespace = cluster.namespace()
    values = {"job": {"enabled": False}, "injection": {"enabled": True}, "options": {"join-timeout": "5m"}}
    namespace.install(values, release="injection")
    job = manifest_job("job-injected.yaml")
    pod = {"apiVersion": "v1", "kind": "Pod", **job["spec"]["template"]}
    pod["metadata"]["name"] = "probe"
    pod["spec"]["restartPolicy"] = "Always"
    # The server loads the mutating policies, and the checking ones, each some time after they are stored.
    cluster.eventually(lambda: "restartPolicy is now Never" in namespace.admit(pod)[1], "the policies to load")


@pytest.fixture
def kubelet(namespace, s3_bucket, tmp_path, fork_server):
    """The Secret `ckptsync-credentials` opens `s3_bucket`.

    The sandboxes cannot write bytecode. The fork server's imports have written it, for the dependencies too.
    """
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "ckptsync-credentials"}}
    namespace.create(secret | {"stringData": s3_bucket.env | {"CKPTSYNC_HEARTBEAT": "0.5"}})
    kubelet = Kubelet(namespace, tmp_path)
    yield kubelet
    kubelet.stop()
