"""MinIO over HTTPS, at the far end of a link that can be shaped and counted. The caller has its own network."""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import psutil
import trustme
from botocore.exceptions import BotoCoreError, ClientError

from bench.hosts import Host, host, linked_to

REPO = Path(__file__).parents[1]
MIB = 1 << 20
ROUND_TRIP = 0.05
RATE_OF_A_FAR_CONNECTION = 10 * MIB

_CLIENT, _SERVER = "10.77.0.1", "10.77.0.2"
_NEAR_PORT, _FAR_PORT = 9000, 9001
_KEY, _SECRET, _REGION = "benchkey", "benchsecret", "us-east-1"


def wait_until(condition: Callable[[], object], what: str, timeout: float = 300) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(0.005)


def _sh(command: str) -> None:
    subprocess.run(command.split(), check=True)


class Rig:
    def __init__(self, scratch: Path, objects: Path, far_side: Host, servers: list[psutil.Popen]) -> None:
        self.scratch = scratch
        self.servers = servers
        self.ca_bundle = str(scratch / "ca.pem")
        self.endpoint = f"https://{_SERVER}:{_NEAR_PORT}"
        self._objects = objects
        self._far_side = far_side
        self._numbers = itertools.count()
        session = boto3.Session(_KEY, _SECRET, region_name=_REGION)
        self._client = session.client("s3", endpoint_url=self.endpoint, verify=self.ca_bundle)

    @property
    def env(self) -> dict[str, str]:
        """Built from nothing, so that no account or proxy of the user's is in reach."""
        return {
            **{name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ},
            "HOME": str(self.scratch),
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_REGION": _REGION,
            "AWS_DEFAULT_REGION": _REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CA_BUNDLE": self.ca_bundle,
        }

    def is_ready(self) -> bool:
        with suppress(OSError, BotoCoreError, ClientError):
            socket.create_connection((_SERVER, _NEAR_PORT)).close()
            socket.create_connection((_SERVER, _FAR_PORT)).close()
            self._client.list_buckets()
            return True
        return False

    @contextmanager
    def bucket(self) -> Iterator[str]:
        name = f"bench-{next(self._numbers)}"
        self._client.create_bucket(Bucket=name)
        yield f"{name}/run"
        shutil.rmtree(self._objects / name, ignore_errors=True)

    @contextmanager
    def directory(self) -> Iterator[Path]:
        """Empty, and with room beside it for ckptsync's state."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as parent:
            Path(parent, "run").mkdir()
            yield Path(parent, "run")

    @contextmanager
    def shaped(self, rate: int, *, far: bool = False) -> Iterator[None]:
        """Limits what is sent to `rate` bytes a second. With `far`, requests go through the relay."""
        near = self.endpoint
        _sh(f"tc qdisc add dev client root tbf rate {rate}bps burst 1m latency 50ms")
        self.endpoint = f"https://{_SERVER}:{_FAR_PORT}" if far else near
        try:
            yield
        finally:
            self.endpoint = near
            _sh("tc qdisc del dev client root")

    @contextmanager
    def shaped_back(self, rate: int) -> Iterator[None]:
        """Limits what is received."""
        self._far_side.sh(f"tc qdisc add dev server root tbf rate {rate}bps burst 1m latency 50ms")
        try:
            yield
        finally:
            self._far_side.sh("tc qdisc del dev server root")

    def hosts(self, count: int, rate: int) -> AbstractContextManager[list[Host]]:
        return linked_to(self._far_side, count, rate)

    def sent(self) -> int:
        """By the kernel's count on the link, headers and all."""
        return psutil.net_io_counters(pernic=True)["client"].bytes_sent

    def received(self) -> int:
        return psutil.net_io_counters(pernic=True)["client"].bytes_recv


def _issue_certificate(scratch: Path) -> None:
    authority = trustme.CA()
    certificate = authority.issue_cert(_SERVER)
    certificate.private_key_pem.write_to_path(scratch / "private.key")
    certificate.cert_chain_pems[0].write_to_path(scratch / "public.crt")
    authority.cert_pem.write_to_path(scratch / "ca.pem")


@contextmanager
def rigged(scratch: Path) -> Iterator[Rig]:
    minio = shutil.which("minio", path=f"{REPO / '.tools/minio/bin'}{os.pathsep}{os.environ['PATH']}")
    if minio is None:
        raise SystemExit("MinIO is not installed: scripts/test installs it")
    _issue_certificate(scratch)
    with ExitStack() as stack:
        # In memory, as a real store does not share the trainer's disk.
        objects = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptsync-bench-", dir="/dev/shm")))

        def start(*command: object, **options: object) -> psutil.Popen:
            process = psutil.Popen(list(map(str, command)), **options)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        far_side = stack.enter_context(host())
        there = " ".join(far_side.prefix)
        _sh(f"ip link add client type veth peer name server netns {far_side.pid}")
        for prefix, device, address in (("", "client", _CLIENT), (there, "server", _SERVER)):
            _sh(f"{prefix} ip address add {address}/24 dev {device}")
            _sh(f"{prefix} ip link set {device} mtu 9000 up")
            _sh(f"{prefix} ip link set lo up")
        settings = {"ROOT_USER": _KEY, "ROOT_PASSWORD": _SECRET, "UPDATE": "off", "BROWSER": "off"}
        env = {"PATH": os.environ["PATH"], "HOME": str(scratch), **{f"MINIO_{k}": v for k, v in settings.items()}}
        serve = ["server", objects, "--address", f"{_SERVER}:{_NEAR_PORT}", "--certs-dir", scratch, "--quiet"]
        relay = ["-m", "bench.relay", _SERVER, _FAR_PORT, _NEAR_PORT, ROUND_TRIP, RATE_OF_A_FAR_CONNECTION]
        servers = [
            start(*there.split(), minio, *serve, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
            start(*there.split(), sys.executable, *relay, cwd=REPO),
        ]
        rig = Rig(scratch, objects, far_side, servers)
        wait_until(rig.is_ready, "MinIO")
        yield rig
