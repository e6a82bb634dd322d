"""A real Prometheus on loopback."""

import json
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress

import yaml

from tests.kubernetes.tools import program
from tests.support.servers import ServerProcess, free_port


class Prometheus:
    def __init__(self, address):
        self._address = address

    def ask(self, route, **parameters):
        url = f"http://{self._address}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=60) as reply:
            return json.load(reply)["data"]

    def query(self, expression):
        return [float(each["value"][1]) for each in self.ask("query", query=expression)["result"]]

    def firing(self):
        alerts = self.ask("alerts")["alerts"]
        return {each["labels"]["alertname"]: each["annotations"] for each in alerts if each["state"] == "firing"}

    def is_ready(self):
        with suppress(OSError):
            return self.query("vector(1)")


def arguments(directory, config, address):
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    return [
        f"--config.file={directory}/prometheus.yml",
        f"--storage.tsdb.path={directory}/tsdb",
        f"--web.listen-address={address}",
    ]


@contextmanager
def serving(directory, config):
    address = f"127.0.0.1:{free_port()}"
    prometheus = Prometheus(address)
    command = [program("prometheus"), *arguments(directory, config, address)]
    server = ServerProcess(command, {}, directory / "prometheus.log", prometheus.is_ready)
    server.start()
    try:
        yield prometheus
    finally:
        server.stop()
