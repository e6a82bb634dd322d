"""Runs a stored pod's own commands, environment and probes, in the order that the kubelet's documentation gives.

Each container is PID 1 in a bubblewrap sandbox, under its uid, with its mounts and a read-only root. Every image
stands for this checkout. Probes and restarts come sooner than in a cluster, and resource limits are not enforced.
"""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from tests.kubernetes.tools import program
from tests.support.servers import REPO, free_port, wait_until

_IMAGE_ENTRYPOINT = ["ckptsync"]
_IMAGE_ENV = {
    "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    "HOME": "/var/lib/ckptsync",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": str(REPO),  # The environment may have been installed from another checkout.
}
_IMAGE_PATHS = ["/usr", "/bin", "/lib", "/lib64", "/etc", sys.base_prefix, sys.prefix, str(REPO)]
_PROBE_PERIOD = 0.3


def _expand(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


class Container:
    def __init__(self, pod, spec):
        self.pod, self.spec, self.name = pod, spec, spec["name"]
        self.starts = 0
        self._process = None
        self._log = pod.directory / f"{self.name}.log"
        self._message = pod.directory / f"{self.name}.message"
        self._log.touch()

    @property
    def exit_code(self):
        return self._process and self._process.poll()

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    @property
    def log(self):
        return self._log.read_text()

    @property
    def termination_message(self):
        return self._message.read_bytes()[-4096:].decode()

    def start(self):
        self._message.write_text("")
        self.starts += 1
        self.has_started = "startupProbe" not in self.spec
        self._failures, self._probed_at, self._signals = 0, 0.0, set()
        self._env = env = self._environment()
        command = [
            _expand(word, env) for word in self.spec.get("command", _IMAGE_ENTRYPOINT) + self.spec.get("args", [])
        ]
        reading, writing = os.pipe()
        with self._log.open("a") as log, open(reading) as info:
            sandbox = [*self._sandbox(), "--info-fd", str(writing), *command]
            self._process = subprocess.Popen(
                sandbox, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[writing]
            )
            os.close(writing)
            self.pid = json.load(info)["child-pid"]

    def signal(self, number):
        """Once for each start, and to PID 1 alone."""
        if self.is_running and number not in self._signals:
            self._signals.add(number)
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        if self._process:
            self._process.wait()

    def exec(self, *command):
        return subprocess.run([*self._sandbox(), *command], env=self._env, capture_output=True, text=True)

    def probe(self):
        if not self.is_running or time.monotonic() < self._probed_at + _PROBE_PERIOD:
            return
        if not self.has_started:
            self.has_started = self._passes(self.spec["startupProbe"])
        elif probe := self.spec.get("livenessProbe"):
            self._failures = 0 if self._passes(probe) else self._failures + 1
            if self._failures >= probe["failureThreshold"]:
                self.signal(signal.SIGTERM)
        self._probed_at = time.monotonic()

    def _passes(self, probe):
        if "exec" in probe:
            return self.exec(*probe["exec"]["command"]).returncode == 0
        (port,) = (each["containerPort"] for each in self.spec["ports"] if each["name"] == probe["httpGet"]["port"])
        url = f"http://{self.pod.address(port)}{probe['httpGet']['path']}"
        with suppress(OSError), urllib.request.urlopen(url, timeout=probe["timeoutSeconds"]):
            return True
        return False

    def _environment(self):
        env = {}
        for source in self.spec.get("envFrom", []):
            secret = self.pod.namespace.get(f"secret/{source['secretRef']['name']}")
            env |= {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
        for each in self.spec.get("env", []):
            if "valueFrom" in each:
                kind, key = re.fullmatch(
                    r"metadata\.(\w+)\['(.+)'\]", each["valueFrom"]["fieldRef"]["fieldPath"]
                ).groups()
                env[each["name"]] = self.pod.manifest["metadata"][kind][key]
            else:
                env[each["name"]] = _expand(each.get("value", ""), env)
        if "CKPTSYNC_METRICS" in env:
            env["CKPTSYNC_METRICS"] = self.pod.address(int(env["CKPTSYNC_METRICS"].removeprefix(":")))
        return _IMAGE_ENV | env | {"AWS_EC2_METADATA_DISABLED": "true"}

    def _sandbox(self):
        user = self.pod.manifest["spec"]["securityContext"] | self.spec.get("securityContext", {})
        words = [
            program("bwrap"),
            "--unshare-user",
            "--unshare-pid",
            "--as-pid-1",
            "--die-with-parent",
            "--new-session",
        ]
        words += ["--uid", user["runAsUser"], "--gid", user.get("runAsGroup", 0), "--proc", "/proc", "--dev", "/dev"]
        for path in _IMAGE_PATHS:
            words += ["--ro-bind-try", path, path]
        for mount in sorted(self.spec.get("volumeMounts", []), key=lambda mount: mount["mountPath"]):
            words += [
                "--ro-bind" if mount.get("readOnly") else "--bind",
                self.pod.volume(mount["name"]),
                mount["mountPath"],
            ]
        words += ["--bind", self._message, self.spec["terminationMessagePath"], "--remount-ro", "/", "--chdir", "/"]
        return list(map(str, words))


class Pod:
    def __init__(self, namespace, manifest, directory):
        assert manifest["spec"]["restartPolicy"] == "Never"
        self.namespace, self.manifest = namespace, manifest
        self.directory = directory / manifest["metadata"]["name"]
        self.directory.mkdir()
        self.init = [Container(self, each) for each in manifest["spec"].get("initContainers", [])]
        self.sidecars = [each for each in self.init if each.spec.get("restartPolicy") == "Always"]
        (self.trainer,) = (Container(self, each) for each in manifest["spec"]["containers"])
        self.containers = {each.name: each for each in [*self.init, self.trainer]}
        self.phase = "Pending"
        self._deadline = None
        self._ports = {}

    def __getitem__(self, name):
        return self.containers[name]

    def address(self, port):
        """Pods have no network of their own here, so each port moves to a free one on loopback."""
        return f"127.0.0.1:{self._ports.setdefault(port, free_port())}"

    def volume(self, name):
        (volume,) = (each for each in self.manifest["spec"]["volumes"] if each["name"] == name)
        claim = volume.get("persistentVolumeClaim")
        path = self.directory.parent / claim["claimName"] if claim else self.directory / name
        path.mkdir(exist_ok=True)
        return path

    @property
    def has_ended(self):
        return self.phase in ("Succeeded", "Failed")

    def terminate(self):
        """Starts the one grace period that the trainer, and after it the sidecar, must fit in."""
        self._deadline = self._deadline or time.monotonic() + self.manifest["spec"]["terminationGracePeriodSeconds"]

    def kill(self):
        for each in reversed(self.containers.values()):
            each.kill()
        self.phase = "Failed"

    def sync(self):
        """One turn of the kubelet's loop."""
        if self.has_ended:
            return
        if self.trainer.exit_code is not None or any(each.exit_code for each in self.init if each not in self.sidecars):
            self.terminate()
        if self._deadline:
            self._wind_down()
            return
        for each in self.containers.values():
            if not each.starts or (each in self.sidecars and not each.is_running):
                each.start()
            each.probe()
            is_through = each.has_started if each in self.sidecars else each.exit_code == 0
            if not is_through and not self.trainer.starts:
                return
        self.phase = "Running"

    def _wind_down(self):
        running = [each for each in self.containers.values() if each.is_running]
        if running:
            running[-1].signal(signal.SIGTERM if time.monotonic() < self._deadline else signal.SIGKILL)
            return
        self.phase = "Succeeded" if self.trainer.exit_code == 0 else "Failed"
        self.report()

    def report(self):
        def states(containers):
            ended = [each for each in containers if each.exit_code is not None]
            return [{"name": each.name, "state": {"terminated": {"exitCode": each.exit_code}}} for each in ended]

        status = {"initContainerStatuses": states(self.init), "containerStatuses": states([self.trainer])}
        self.namespace.report(self.manifest, status | {"phase": self.phase})


class Kubelet:
    def __init__(self, namespace, directory):
        self.namespace, self.directory = namespace, directory
        self.pods = []

    def admit(self, count=1):
        """Takes the next pods that the controller makes, while the others keep running."""

        def new():
            known = [pod.manifest["metadata"]["uid"] for pod in self.pods]
            found = [each for each in self.namespace.pending_pods() if each["metadata"]["uid"] not in known]
            return found if len(found) >= count else time.sleep(1.5)

        self.run_until(new, f"{count} new pods")
        pods = [Pod(self.namespace, each, self.directory) for each in new()[:count]]
        for pod in pods:
            name = pod.manifest["metadata"]["name"]
            target = {"kind": "Node", "name": "node"}
            self.namespace.create({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": target})
        self.pods += pods
        return pods

    def evict(self, pod):
        """As a drain does before a spot machine goes."""
        name = pod.manifest["metadata"]["name"]
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        path = f"/api/v1/namespaces/{self.namespace.name}/pods/{name}/eviction"
        self.namespace.cluster.kubectl("create", f"--raw={path}", "--filename=-", stdin=eviction)
        pod.terminate()

    def run_until(self, condition, what):
        def holds():
            for pod in self.pods:
                pod.sync()
            time.sleep(0.1)
            return condition()

        wait_until(holds, what, timeout=150)

    def stop(self):
        for pod in self.pods:
            pod.kill()
            for each in pod.containers.values():
                print(f"--- {pod.directory.name} {each.name}\n{each.log}")
