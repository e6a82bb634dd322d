"""Further machines: each a network namespace, with a link of its own to the store."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Host:
    pid: int
    """Of the process that holds the namespace."""

    @property
    def prefix(self) -> list[str]:
        """Put before a command to run it there. The command keeps the process id."""
        return ["nsenter", "--target", str(self.pid), "--net"]

    def sh(self, command: str) -> None:
        subprocess.run([*self.prefix, *command.split()], check=True)

    def sent(self) -> int:
        return self._counters()[8]

    def received(self) -> int:
        return self._counters()[0]

    def _counters(self) -> list[int]:
        return list(map(int, Path(f"/proc/{self.pid}/net/dev").read_text().partition("uplink:")[2].split()[:16]))


@contextmanager
def host() -> Iterator[Host]:
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
    ) as holder:
        try:
            holder.stdout.readline()
            Host(holder.pid).sh("ip link set lo up")
            yield Host(holder.pid)
        finally:
            holder.kill()


@contextmanager
def linked_to(server: Host, count: int, rate: int) -> Iterator[list[Host]]:
    """Each link carries `rate` bytes a second, either way."""
    with ExitStack() as stack:
        hosts = [stack.enter_context(host()) for _ in range(count)]
        for number, each in enumerate(hosts, 1):
            far_end = f"node{number}"
            each.sh(f"ip link add name uplink type veth peer name {far_end} netns {server.pid}")
            stack.callback(server.sh, f"ip link delete {far_end}")
            for side, device, last in ((each, "uplink", 1), (server, far_end, 2)):
                side.sh(f"ip address add 10.77.{number}.{last}/24 dev {device}")
                side.sh(f"ip link set dev {device} mtu 9000 up")
                side.sh(f"tc qdisc add dev {device} root tbf rate {rate}bps burst 1m latency 50ms")
            each.sh(f"ip route add default via 10.77.{number}.2")
        yield hosts
