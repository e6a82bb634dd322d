"""The Compose file, as Compose parses it. With no Docker engine, its commands run here as plain processes."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.kubernetes.tools import DEPLOY, program, run
from tests.support.servers import REPO, free_port


@pytest.fixture(scope="module")
def project():
    return run(program("docker-compose"), f"--file={DEPLOY}/compose/compose.yaml", "config", "--format=json").stdout


def test_what_it_mounts_exists_and_its_ports_stay_on_this_machine(project):
    services = json.loads(project)["services"].values()

    bound = [each["source"] for service in services for each in service["volumes"] if each["type"] == "bind"]
    assert len(bound) == 4 and all(Path(each).is_file() for each in bound)
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}
    assert all(Path(service["build"]["context"]) == REPO for service in services if "build" in service)


def test_its_commands_store_a_checkpoint(project, cli, tmp_path):
    store, metrics = (f"127.0.0.1:{free_port()}" for _ in range(2))
    moved = project.replace("minio:9000", store).replace("--address :9000", f"--address {store}")
    services = json.loads(moved.replace('":9753"', f'"{metrics}"').replace("127.0.0.1:9753", metrics))["services"]
    path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(program("minio")).parent), os.environ["PATH"]])

    def start(name, command=None):
        service = services[name]
        (volume,) = service["volumes"]
        command = command or [*(service.get("entrypoint") or ["ckptsync"]), *(service.get("command") or [])]
        words = [word.replace(volume["target"], str(tmp_path / volume["source"])) for word in command]
        return cli.with_env(PATH=path, HOME=str(tmp_path), MINIO_BROWSER="off", **service.get("environment", {})).spawn(
            *words
        )

    start("minio")
    start("resume").wait()
    sidecar = start("ckptsync")
    sidecar.wait_for("watching")
    start("ckptsync", services["ckptsync"]["healthcheck"]["test"][1:]).wait()
    trainer = start("trainer")
    trainer.wait_until(lambda: "starting" in trainer.stdout, "the trainer")
    trainer.stop(143)
    sidecar.stop()

    latest = start("resume", ["ckptsync", "latest", services["resume"]["environment"]["CKPTSYNC_DEST"]]).wait()
    assert f"saved {latest.stdout.strip().removesuffix('.safetensors')}\n" in trainer.stdout
