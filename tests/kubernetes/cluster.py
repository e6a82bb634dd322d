"""A real API server and controller manager, in a network namespace of their own. With no kubelet, pods stay Pending."""

import json
import os
import secrets
import subprocess
import time
from contextlib import ExitStack, suppress

from tests.kubernetes.tools import CHART, Refused, program, run
from tests.support.servers import ServerProcess, wait_until

SERVER = "https://127.0.0.1:6443"
_ETCD = "http://127.0.0.1:2379"


class Cluster:
    def __init__(self, directory):
        self.directory = directory
        self.kubeconfig = directory / "kubeconfig"
        self._env = {"HOME": str(directory), "KUBECONFIG": str(self.kubeconfig)}
        self._running = ExitStack()

    def start(self):
        # `cat` holds the namespace open, and ends with the tests, however they end.
        holder = [
            program("unshare"),
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            f"{program('ip')} link set lo up && echo up && cat",
        ]
        holding = self._running.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holding.stdout.readline() == b"up\n", "cannot make a network namespace"
        self.inside = [program("nsenter"), f"--target={holding.pid}", "--user", "--net", "--preserve-credentials"]

        here, token = self.directory, secrets.token_hex(16)
        run(program("openssl"), "genrsa", "-out", here / "accounts.key", "2048")
        (here / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(
            json.dumps(
                {
                    "clusters": [
                        {"name": "t", "cluster": {"server": SERVER, "certificate-authority": f"{here}/apiserver.crt"}}
                    ],
                    "users": [{"name": "t", "user": {"token": token}}],
                    "contexts": [{"name": "t", "context": {"cluster": "t", "user": "t"}}],
                    "current-context": "t",
                }
            )
        )
        self.serve(
            "etcd", f"--data-dir={here}/etcd", f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}"
        )
        self.serve(
            "kube-apiserver",
            f"--etcd-servers={_ETCD}",
            f"--cert-dir={here}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--token-auth-file={here}/tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=https://issuer.invalid",
            f"--service-account-key-file={here}/accounts.key",
            f"--service-account-signing-key-file={here}/accounts.key",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        )
        self.eventually(lambda: self.kubectl("get", "--raw=/readyz"), "the API server")
        self.serve(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=job,serviceaccount,statefulset,replicaset",
        )

    def serve(self, name, *arguments):
        log = self.directory / f"{name}.log"
        server = ServerProcess([*self.inside, program(name), *arguments], self._env, log, lambda: True)
        server.start()
        self._running.callback(server.stop)
        return server

    def stop(self):
        self._running.close()

    def run(self, name, *arguments, stdin=""):
        return run(*self.inside, program(name), *arguments, stdin=stdin, env=os.environ | self._env)

    def kubectl(self, *arguments, stdin=""):
        return self.run("kubectl", *arguments, stdin=stdin)

    @staticmethod
    def eventually(attempt, what):
        """The first true result, through any refusals before it."""
        results = []

        def has_result():
            with suppress(Refused):
                results.append(attempt())
            return any(results) or time.sleep(0.5)

        wait_until(has_result, what, timeout=120)
        return results[-1]

    def namespace(self, level="restricted"):
        name = f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        made = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        self.kubectl("create", "--filename=-", stdin=json.dumps(made))
        namespace = Namespace(self, name)
        self.eventually(lambda: namespace.get("serviceaccount/default"), "the namespace's account")
        return namespace


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def kubectl(self, *arguments, stdin=""):
        return self.cluster.kubectl(f"--namespace={self.name}", *arguments, stdin=stdin)

    def get(self, what):
        return json.loads(self.kubectl("get", what, "--output=json").stdout)

    def create(self, *objects, dry_run=False):
        """A warning is a refusal: a Job that breaks `restricted` gets no more than that, and then no pods."""
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        options = ["--validate=strict", "--warnings-as-errors", *(["--dry-run=server"] if dry_run else [])]
        self.kubectl("create", *options, "--filename=-", stdin=json.dumps(listed))

    def admit(self, pod):
        """The pod as it would be stored, and the warnings."""
        done = self.kubectl("create", "--dry-run=server", "--output=json", "--filename=-", stdin=json.dumps(pod))
        return json.loads(done.stdout), done.stderr

    def install(self, values, *, release="train", chart=CHART):
        arguments = ["upgrade", "--install", release, chart, f"--namespace={self.name}", "--values=-"]
        done = self.cluster.run("helm", *arguments, stdin=json.dumps(values))
        assert "warn" not in done.stderr.lower()
        return done.stdout

    def pending_pods(self):
        pods = [each for each in self.get("pods")["items"] if each["status"]["phase"] == "Pending"]
        return sorted(pods, key=lambda pod: pod["metadata"]["name"])

    def pods(self, count=1):
        """Waits until the controllers have made that many."""
        return self.cluster.eventually(lambda: len(pods := self.pending_pods()) == count and pods, f"{count} pods")

    def report(self, pod, status):
        """Does what only a kubelet would."""
        patch = json.dumps({"status": status})
        self.kubectl(
            "patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", f"--patch={patch}"
        )
