"""`--notify`, against a receiver on loopback."""

import json
import sys
import threading
from pathlib import Path

import pytest

import ckptsync
from ckptsync.settings.loading import checked
from tests.daemon.runs import METRICS, outage, save_file, slow
from tests.health.scanning import NAN, floats, safetensors
from tests.support.cli import tree
from tests.support.local_http import Answer, LocalHttp

SECRET = "/services/T0/s3cr3t"


class Receiver:
    def __init__(self):
        self.messages, self.answer = [], lambda: Answer(200)
        self.server = LocalHttp(self._respond)

    def _respond(self, call):
        assert (call.method, call.path, call.headers["Content-Type"]) == ("POST", SECRET, "application/json")
        self.messages.append(json.loads(call.body))
        return self.answer()

    @property
    def url(self):
        return self.server.endpoint + SECRET

    @property
    def events(self):
        return [message["event"] for message in self.messages]


@pytest.fixture
def receiver():
    made = Receiver()
    with made.server:
        yield made


def test_an_outage_is_one_message_and_its_end_another(cli, s3_proxy, receiver, tmp_path):
    ckptsync, run = cli.on(s3_proxy.bucket), tmp_path / "run"
    watcher = ckptsync.watch(run, "--notify", receiver.url, "--notify-after", 2)
    with outage(s3_proxy):
        save_file(run, "step_1.pt")
        watcher.wait_until(lambda: receiver.events, "the first message")
        tried = len(s3_proxy.requests)
        watcher.wait_until(lambda: len(s3_proxy.requests) > tried + 1, "more retries")
    watcher.wait_until(lambda: "recovered" in receiver.events, "the recovery")
    watcher.stop()
    assert receiver.events == ["stuck", "recovered", "ended"]
    assert "STUCK" in receiver.messages[0]["text"] and ckptsync.dest in receiver.messages[0]["text"]
    assert (receiver.messages[-1]["exit_code"], receiver.messages[-1]["step"]) == (0, 1)


def test_unhealthy_saves_and_a_lower_step_are_each_told_once(cli, local_bucket, receiver, tmp_path):
    ckptsync, run = cli.on(local_bucket).with_env(CKPTSYNC_NOTIFY=receiver.url), tmp_path / "run"
    (folder := run / "<!channel>").mkdir(parents=True)
    watcher = ckptsync.watch(run)
    for step, value in ((20, 1.0), (30, NAN), (40, NAN), (11, 2.0), (12, 3.0)):
        (folder / f"step_{step}.safetensors").write_bytes(safetensors({"weight": floats(value, fill=step)}))
        watcher.wait_for("committed", step=step)
        if step == 30:
            watcher.wait_until(lambda: receiver.events, "the first message")
    watcher.stop()
    assert receiver.events == ["unhealthy", "step_went_back", "ended"]
    assert "&lt;!channel&gt;/step_30.safetensors is UNHEALTHY" in receiver.messages[0]["text"]


def test_the_end_of_a_job_has_its_exit_code_and_a_good_sync_is_silent(cli, local_bucket, receiver, tmp_path):
    ckptsync, run = cli.on(local_bucket).with_env(CKPTSYNC_NOTIFY=receiver.url), tmp_path / "run"
    save_file(run, "step_1.pt")
    ckptsync.sync(run)
    assert receiver.events == []
    ckptsync.run("run", run, ckptsync.dest, "--", sys.executable, "-c", "exit(9)", code=9)
    (tmp_path / "other").mkdir()
    ckptsync.sync(tmp_path / "other", code=4)
    assert [(each["event"], each["exit_code"]) for each in receiver.messages] == [("ended", 9), ("ended", 4)]
    assert "safe: step_1.pt" in receiver.messages[0]["text"]


@pytest.mark.slow
def test_a_job_that_trains_on_after_losing_its_run_says_so_at_once(cli, local_bucket, receiver, tmp_path):
    ckptsync, run = cli.on(local_bucket), tmp_path / "run"
    job = ckptsync.start("run", run, ckptsync.dest, "--notify", receiver.url, "--", "sleep", 600)
    job.wait_for("watching")
    save_file(tmp_path / "other", "step_1.pt")
    ckptsync.sync(tmp_path / "other", "--take-over", 1)
    job.wait_until(lambda: receiver.events, "the first message")
    job.stop(code=4)
    assert receiver.events == ["stuck", "ended"] and "taken the run over" in receiver.messages[0]["text"]


@pytest.mark.slow
def test_a_sidecar_tells_too(local_bucket, receiver, tmp_path):
    with ckptsync.Sidecar(tmp_path / "run", local_bucket.url, notify=receiver.url):
        save_file(tmp_path / "run", "step_1.pt")
    assert [(each["event"], each["step"]) for each in receiver.messages] == [("ended", 1)]


@pytest.mark.parametrize("fault", ["hangs", slow("redirects"), slow("is gone")])
def test_a_bad_receiver_holds_nothing_up_and_its_url_is_never_shown(cli, local_bucket, receiver, tmp_path, fault):
    ckptsync, run, url, over = cli.on(local_bucket), tmp_path / "run", receiver.url, threading.Event()
    receiver.answer = lambda: (fault == "hangs" and over.wait(), Answer(302, headers={"Location": url}))[1]
    if fault == "is gone":
        receiver.server.stop()
    run.mkdir()
    (run / "step_1.safetensors").write_bytes(safetensors({"weight": floats(NAN)}))
    try:
        watcher = ckptsync.watch(run, "--notify", url)
        watcher.wait_until(lambda: receiver.events or watcher.events("did not reach"), "the first try")
        (run / "step_2.safetensors").write_bytes(safetensors({"weight": floats(1.0)}))
        watcher.wait_for("committed", step=2)
        watcher.stop()
    finally:
        over.set()
    assert watcher.events("the receiver of --notify")
    assert "s3cr3t" not in watcher.stderr + str(tree(tmp_path)) + str(tree(Path(ckptsync.dest)))


@pytest.mark.slow
def test_a_message_that_fails_is_sent_again_as_the_same_one(cli, local_bucket, receiver, tmp_path):
    receiver.answer = lambda: Answer(503 if len(receiver.messages) == 1 else 200)
    (run := tmp_path / "run").mkdir()
    (run / "step_1.safetensors").write_bytes(safetensors({"weight": floats(NAN)}))
    watcher = cli.on(local_bucket).watch(run, "--notify", receiver.url)
    watcher.wait_until(lambda: receiver.messages[1:], "the second try")
    watcher.stop()
    assert receiver.events == ["unhealthy", "unhealthy", "ended"] and receiver.messages[0] == receiver.messages[1]


@pytest.mark.quick
def test_a_log_that_waits_its_turn_is_not_stuck(cli, local_bucket, receiver, tmp_path):
    (run := tmp_path / "run").mkdir()
    options = ("--notify", receiver.url, "--notify-after", "2s", "--loose-interval", "1h", *METRICS)
    watcher = cli.on(local_bucket).watch(run, *options)

    def lag_after_a_line():
        with (run / "train.log").open("a") as log:
            log.write("a line\n")
        return watcher.metric("lag_seconds")

    watcher.wait_until(lambda: lag_after_a_line() > 4, "the lag")
    watcher.stop()
    assert "stuck" not in receiver.events


def test_a_port_that_cannot_be_is_refused(cli, tmp_path):
    refused = cli.run("sync", tmp_path, tmp_path.parent / "dest", "--notify", f"http://127.0.0.1:99999{SECRET}", code=2)
    assert refused.events("port") and "s3cr3t" not in refused.stderr


def test_the_url_is_in_no_error_and_no_repr(cli, tmp_path):
    assert "s3cr3t" not in repr(checked(notify=f"http://127.0.0.1{SECRET}"))
    refused = cli.run("sync", tmp_path, tmp_path.parent / "dest", "--notify", f"127.0.0.1{SECRET}", code=2)
    assert refused.events("--notify") and "s3cr3t" not in refused.stderr
