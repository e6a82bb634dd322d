"""Whatever goes wrong, no secret reaches a log, a verdict or the bucket."""

import itertools
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, quote

from tests.faults.rig import MARKED, TWO_PARTS, each_once, save
from tests.support.azurite import ACCOUNT, KEY
from tests.support.minio import SECRET_KEY
from tests.support.objects import read
from tests.support.proxy import Proxy, Refuse, Reply, Reset, RewriteHeaders


def malformed(exchange):
    """urllib3 logs a warning for the header, with the request's whole URL; and Azure's SDK one for the body."""
    return Reply(503, {"Content-Length": "4", "Content-Type": "text/plain", "not a name": "x"}, b"busy")


def all_that_is_said(ckptsync, proxy, tmp_path, otherwise=None):
    """By a sync that fails now and then, by one that is cut off, and by a doctor that is refused."""
    run, verdict, dest = tmp_path / "run", tmp_path / "verdict", ckptsync.dest
    ckptsync = ckptsync.with_env(**MARKED, CKPTSYNC_WORKERS="1", CKPTSYNC_VERDICT_FILE=str(verdict))
    faults = itertools.cycle([malformed, Reset()])
    flaky = each_once(lambda exchange: next(faults)(exchange), lambda each: each.is_write and "step-" in each.key)
    proxy.rule = lambda each: flaky(each) or otherwise
    save(run, "step-1", TWO_PARTS)
    processes = [ckptsync.sync(run)]

    proxy.rule = lambda each: Reset() if "step-2" in each.key else otherwise
    save(run, "step-2")
    processes.append(ckptsync.sync(run, "--retry-for", 2, code=1))
    proxy.rule = lambda _: Refuse(403)
    processes.append(ckptsync.run("doctor", dest, code=1))

    assert [line for each in processes for line in each.stderr.splitlines() if not line.startswith("{")] == []
    store = proxy.upstream.open()
    stored = [read(store, each.key).decode() for each in store.list(".ckptsync/heartbeats/")]
    assert stored and "gave up" in verdict.read_text()
    return "\n".join([verdict.read_text(), *stored, *(each.stdout + each.stderr for each in processes)])


def test_a_sas_token_which_travels_in_the_url(cli, azurite, azure_bucket, azure_container, tmp_path):
    from azure.storage.blob import generate_container_sas

    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(ACCOUNT, azure_container.container_name, KEY, permission="racwdl", expiry=expiry)
    with Proxy(azure_bucket) as proxy:
        env = {"AZURE_STORAGE_CONNECTION_STRING": "", "AZURE_STORAGE_ACCOUNT": ACCOUNT}
        ckptsync = cli.on(proxy.bucket).with_env(**env, AZURE_STORAGE_SAS_TOKEN=token)
        said = all_that_is_said(ckptsync, proxy, tmp_path)
    signature = parse_qs(token)["sig"][0]
    assert proxy.requests[0].query["sig"] == signature
    assert "sig=" not in said and signature not in said and quote(signature) not in said


def test_an_aws_secret_its_token_and_a_proxys_password(cli, s3_proxy, tmp_path):
    through = s3_proxy.bucket.endpoint.replace("//", "//user:proxy-password@")
    ckptsync = cli.on(s3_proxy.bucket).with_env(AWS_SESSION_TOKEN="session-token", HTTP_PROXY=through)
    accept = RewriteHeaders({"x-amz-security-token": None, "proxy-authorization": None})

    def as_origin(exchange):
        return accept(replace(exchange, target=exchange.target.removeprefix(s3_proxy.bucket.endpoint)))

    said = all_that_is_said(ckptsync, s3_proxy, tmp_path, as_origin)
    assert {"x-amz-security-token", "proxy-authorization"} <= s3_proxy.requests[0].headers.keys()
    assert [secret for secret in (SECRET_KEY, "session-token", "proxy-password") if secret in said] == []
