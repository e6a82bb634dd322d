"""The Dockerfile, built by buildah on a Debian base from debootstrap, since no image registry need be in reach."""

import json
import os
import signal
import sys
import tomllib

import pytest

from tests.kubernetes.tools import program, run
from tests.support.servers import REPO, missing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

BASE = REPO / ".tools/image-base"
TOY = ["python", "-m", "ckptsync.toy", "/data/run", "--steps=100", "--step-seconds=0.05"]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Its unpacked root, and its configuration."""
    if os.geteuid() != 0 or not (BASE / ".installed").exists():
        missing("the image's base (as root: scripts/install-kubernetes-tools --all)")
    here = tmp_path_factory.mktemp("image")

    def buildah(*arguments):
        store = [f"--root={here}/store", f"--runroot={here}/run", "--storage-driver=vfs"]
        return run(
            program("buildah"), *store, *arguments, env=os.environ | {"BUILDAH_ISOLATION": "chroot"}
        ).stdout.strip()

    project = tomllib.loads((REPO / "pyproject.toml").read_text())
    needs = project["project"]["dependencies"] + project["build-system"]["requires"]
    run(
        sys.executable,
        "-m",
        "pip",
        "download",
        "--python-version=3.11",
        "--only-binary=:all:",
        f"--dest={here}/wheels",
        *needs,
    )
    base = buildah("from", "scratch")
    buildah("add", "--quiet", base, BASE / "rootfs", "/")
    buildah("config", "--env=PATH=/usr/bin:/bin", "--env=PIP_NO_INDEX=1", "--env=PIP_FIND_LINKS=/wheels", base)
    buildah("commit", "--quiet", "--rm", base, "localhost/base")
    wheels = f"--volume={here}/wheels:/wheels:ro"
    buildah("build", "--pull-never", wheels, "--build-arg=BASE=localhost/base", "--tag=localhost/ckptsync", REPO)
    config = json.loads(buildah("inspect", "--type=image", "localhost/ckptsync"))["OCIv1"]["config"]
    yield buildah("mount", buildah("from", "--pull-never", "localhost/ckptsync")), config
    buildah("rm", "--all")
    buildah("rmi", "--all", "--force")


class Contained:
    """PID 1, on a read-only root, under a real uid that the image does not know."""

    def __init__(self, cli, image, volume, *command):
        root, config = image
        volume.mkdir(exist_ok=True)
        os.chown(volume, 4321, 4321)
        sandbox = [program("bwrap"), "--unshare-pid", "--as-pid-1", "--ro-bind", root, "/", "--bind", volume, "/data"]
        sandbox += [
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--perms",
            "1777",
            "--tmpfs",
            "/dev/shm",
            "--chdir",
            "/",
            "--clearenv",
        ]
        for name, value in (dict(each.split("=", 1) for each in config["Env"]) | dict(cli.env)).items():
            sandbox += ["--setenv", name, value]
        command = command if command[0] == "python" else [*config["Entrypoint"], *command]
        self.process = cli.spawn(*sandbox, "setpriv", "--reuid=4321", "--regid=4321", "--clear-groups", *command)

    def signal(self, number):
        (pid,) = self.process.children()
        os.kill(pid, number)


def test_it_is_not_root_and_carries_every_clouds_client(image, cli, tmp_path):
    assert image[1]["User"] == "65532:65532"
    stores = ", ".join(f"ckptsync.stores.{module}" for module in ("s3.store", "gcs.store", "azure.store"))
    imports = f"import {stores}, google_crc32c as crc; print(crc.implementation)"
    assert Contained(cli, image, tmp_path, "python", "-c", imports).process.wait().stdout == "c\n"


def test_a_run_is_killed_and_resumed_inside_it(image, cli, s3_bucket, tmp_path):
    ckptsync = cli.on(s3_bucket).with_env(AWS_EC2_METADATA_DISABLED="true")

    def start_pod(volume):
        Contained(ckptsync, image, volume, "resume", "/data/run", ckptsync.dest).process.wait()
        sidecar = Contained(ckptsync, image, volume, "watch", "/data/run", ckptsync.dest)
        sidecar.process.wait_for("watching")
        return sidecar, Contained(ckptsync, image, volume, *TOY)

    sidecar, trainer = start_pod(tmp_path / "first")
    trainer.process.wait_until(lambda: "saved" in trainer.process.stdout, "a save")
    trainer.signal(signal.SIGKILL)
    sidecar.process.wait_for("committed")
    sidecar.signal(signal.SIGKILL)
    sidecar.process.wait(None)
    step = ckptsync.json("latest")["step"]

    sidecar, trainer = start_pod(tmp_path / "second")
    trainer.process.wait()
    sidecar.signal(signal.SIGTERM)
    sidecar.process.wait(0)

    assert trainer.process.stdout.startswith(f"resumed from step {step}\n")
    Contained(cli, image, tmp_path / "reference", *TOY, "--step-seconds=0").process.wait()
    last = "step-100.safetensors"
    assert ckptsync.restored()[last] == (tmp_path / "reference/run" / last).read_bytes()
