"""`/metrics`, `/healthz` and `/readyz`."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Final, get_args

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, exposition
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ckptsync.base.log import log
from ckptsync.base.progress import Progress, SkipReason
from ckptsync.errors import CkptsyncError, cause_of
from ckptsync.settings.values import Address

_BUCKETS: Final = (0.25, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600)
_STUCK_AFTER: Final = 60.0


class _Readings(Collector):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def collect(self) -> Iterator[Metric]:
        progress = self._progress
        for name, meaning, value in (
            ("lag_seconds", "Age of the oldest progress that is not yet safe.", progress.lag(time.time())),
            ("lag_bytes", "Bytes that are not yet safe.", progress.lag_bytes),
            ("pending_files", "Files that are not yet safe.", progress.pending_files),
            ("last_commit_timestamp_seconds", "When latest last moved.", progress.last_commit_at),
            ("start_timestamp_seconds", "When this process began.", progress.started_at),
            ("unfinished_checkpoints", "Seen on disk, but not counted as finished.", len(progress.unfinished)),
            ("missing_nodes", "Nodes that a commit waits for.", len(progress.missing_nodes)),
            ("local_step", "Step of the newest finished checkpoint on disk.", progress.local_step),
            ("committed_step", "Step of the latest committed checkpoint.", progress.committed_step),
            ("steps_behind", "How far the step has gone backwards, with no rollback.", progress.steps_behind),
            ("unhealthy", "1 if the latest checkpoint is unhealthy.", progress.health == "unhealthy"),
            ("unchecked", "1 if the latest checkpoint could not be checked.", progress.health == "unchecked"),
            ("pinned_bytes", "Bytes held on disk until they are stored.", progress.pinned_bytes),
        ):
            yield GaugeMetricFamily(f"ckptsync_{name}", meaning, value)
        missing = GaugeMetricFamily("ckptsync_node_missing", "A node that a commit waits for.", labels=["rank"])
        for rank in progress.missing_nodes:
            missing.add_metric([str(rank)], 1)
        yield missing
        for name, meaning, value in (
            ("commits", "Checkpoints committed.", progress.commits),
            ("uploaded_bytes", "Bytes sent to the store.", progress.uploaded_bytes),
            ("reused_bytes", "Bytes that the store already had.", progress.reused_bytes),
        ):
            yield CounterMetricFamily(f"ckptsync_{name}", meaning, value)
        # A counter that first appears at 1 shows no increase, so each that an alert watches begins at 0.
        skipped = CounterMetricFamily("ckptsync_checkpoints_skipped", "Checkpoints not stored.", labels=["reason"])
        for reason in get_args(SkipReason):
            skipped.add_metric([reason], progress.skipped[reason])
        yield skipped
        requests = CounterMetricFamily("ckptsync_store_requests", "Requests to the store.", labels=["op", "outcome"])
        counts = dict(progress.requests)
        for labels, count in ({(op, "error"): 0 for op in ("put", *(op for op, _ in counts))} | counts).items():
            requests.add_metric(labels, count)
        yield requests


class _Server(ThreadingHTTPServer):
    def __init__(self, address: Address, progress: Progress) -> None:
        host = address.host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.progress = progress
        self.registry = CollectorRegistry()
        self.registry.register(_Readings(progress))
        ProcessCollector(registry=self.registry)
        progress.observe_commit = self._histogram("commit", "From a save being found finished to its commit.").observe
        progress.observe_restore = self._histogram("restore", "A whole restore.").observe
        super().__init__((host, address.port), _Handler)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        # Not `HTTPServer`'s, which asks the DNS for our name and can wait many seconds for it.
        TCPServer.server_bind(self)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"ckptsync_{name}_duration_seconds", meaning, buckets=_BUCKETS, registry=self.registry)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(OSError):  # A probe that hangs up early is not worth a traceback.
            super().handle()

    def do_GET(self) -> None:
        progress = self.server.progress
        match self.path.partition("?")[0]:
            case "/metrics":
                encode, content_type = exposition.choose_encoder(self.headers.get("Accept", ""))
                self._reply(200, encode(self.server.registry), content_type)
            case "/healthz":
                self._check(time.monotonic() - progress.alive_at < _STUCK_AFTER, b"the daemon's loop is stuck\n")
            case "/readyz":
                self._check(progress.ready, b"not yet watching\n")
            case _:
                self._reply(404, b"try /metrics, /healthz or /readyz\n")

    def _check(self, holds: bool, otherwise: bytes) -> None:
        self._reply(*((200, b"ok\n") if holds else (503, otherwise)))

    def _reply(self, status: int, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Probes come every few seconds."""


@contextmanager
def serving(address: Address, progress: Progress) -> Iterator[None]:
    try:
        server = _Server(address, progress)
    except (OSError, UnicodeError, TypeError) as error:
        raise CkptsyncError(
            f"cannot serve metrics on {address.host}:{address.port}: {cause_of(error)}; give another --metrics"
        ) from error
    threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
    log.info("serving metrics", host=server.server_address[0], port=server.server_address[1])
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
