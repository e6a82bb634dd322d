"""A command that runs once says that the store cannot be used. It never says that there is no checkpoint."""

import asyncio
from dataclasses import replace

import pytest

from ckptsync.stores.base import Denied, NoBucket, StoreError
from tests.faults.rig import MARKED, in_process, save
from tests.support.proxy import ExpiredToken, Hang, Proxy, Refuse, Reset, first


def without_its_bucket(bucket):
    return replace(bucket, url=bucket.url.replace("://", "://absent-"))


def read_pointer(bucket, patience):
    with in_process(bucket, patience=patience) as source:
        return asyncio.run(source.history.refresh())


def test_what_resending_cannot_mend_is_not_sent_again_and_again(cloud_bucket):
    with Proxy(without_its_bucket(cloud_bucket)) as proxy:
        with pytest.raises(NoBucket):
            read_pointer(proxy.bucket, patience=3600)
        assert len(proxy.requests) == 1
    with Proxy(cloud_bucket, lambda _: Refuse(403)) as proxy:
        with pytest.raises(Denied):
            read_pointer(proxy.bucket, patience=3600)
        assert len(proxy.requests) == 2
        proxy.rule = lambda _: Reset()
        with pytest.raises(StoreError, match="gave up"):
            read_pointer(proxy.bucket, patience=0.3)


def test_credentials_are_read_afresh_even_after_another_failure(s3_proxy):
    faults = [ExpiredToken(), Refuse(503)]
    s3_proxy.rule = first(lambda exchange: faults.pop()(exchange), times=2)
    assert read_pointer(s3_proxy.bucket, patience=60) is None
    assert not faults


def commands(dest, run):
    save(run, "step-1")
    return {
        "restore": ["restore", dest, run.with_name("back"), "--missing-ok"],
        "resume": ["resume", run.with_name("resumed"), dest],
        "sync": ["sync", run, dest],
        "watch": ["watch", run, dest],
        "latest": ["latest", dest],
        "verify": ["verify", dest],
    }


@pytest.mark.parametrize(
    ("trouble", "names", "cause"),
    [
        ("no bucket", ["restore", "watch"], "the bucket does not exist"),
        ("denied", ["latest", "sync"], "was denied"),
        ("hung", ["verify"], "did not answer in time"),
        ("busy", ["resume"], "gave up"),
    ],
)
def test_a_command_exits_1_and_names_the_cause(cli, s3_proxy, tmp_path, trouble, names, cause):
    bucket = without_its_bucket(s3_proxy.bucket) if trouble == "no bucket" else s3_proxy.bucket
    s3_proxy.rule = lambda _: {"denied": Refuse(403), "hung": Hang(), "busy": Refuse(503)}.get(trouble)
    # Given an hour, it would outlast the test if it retried what cannot pass.
    limits = ["--retry-for", 1, "--request-timeout", 0.5] if trouble in ("hung", "busy") else ["--retry-for", "1h"]
    arguments = commands(bucket.url, tmp_path / "run")
    for name in names:
        process = cli.on(bucket).with_env(**MARKED).run(*arguments[name], *limits, code=1)
        assert process.stdout == ""
        assert cause in process.events(level="error")[-1]["event"]


def test_a_watcher_waits_for_a_store_that_is_down_when_it_starts(cli, s3_proxy, tmp_path):
    s3_proxy.rule = lambda _: Reset()
    save(tmp_path / "run", "step-1")
    options = ["--retry-for", 0.1, "--metrics", "127.0.0.1:0"]
    watcher = cli.on(s3_proxy.bucket).with_env(**MARKED).start("watch", tmp_path / "run", s3_proxy.bucket.url, *options)
    watcher.wait_for("a request to the store failed")
    assert watcher.metric("lag_seconds") > 0
    assert (watcher.get("/healthz")[0], watcher.get("/readyz")[0]) == (200, 503)
    s3_proxy.heal()
    watcher.wait_for("committed", checkpoint="step-1")
    watcher.stop()
