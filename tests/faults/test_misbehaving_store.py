"""One watcher lives through fault after fault. Nothing may be lost, and the lag must tell the truth."""

import random
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ckptsync.format import keys
from tests.faults.rig import (
    FOUR_PARTS,
    MARKED,
    TWO_PARTS,
    committed,
    differing,
    each_once,
    is_download,
    is_part,
    is_swap,
    restored,
    save,
    unfinished_uploads,
)
from tests.support.cli import tree
from tests.support.objects import read
from tests.support.proxy import (
    CutReply,
    ErrorInside200,
    ExpiredToken,
    FlipReplyByte,
    FlipRequestByte,
    Hang,
    Hold,
    LateWrite,
    LostReply,
    Proxy,
    Refuse,
    Reset,
    RewriteHeaders,
    SmallPages,
    first,
)


class Job:
    """A watcher behind a proxy, and everything that its trainer has saved."""

    def __init__(self, cli, proxy, run, **env):
        self.proxy, self.run, self.saves = proxy, run, []
        self.ckptsync = cli.on(proxy.bucket).with_env(**MARKED, CKPTSYNC_WORKERS="1", **env)
        self.watcher = self.ckptsync.watch(run, "--metrics", "127.0.0.1:0", "--request-timeout", 3, "--heartbeat", 2)

    def save(self, size=TWO_PARTS, name=None):
        """Under a name that is used again, the files get versioned keys, and are then copied to the mirrored keys."""
        step = len(self.saves) + 1
        with (self.run / "train.log").open("a") as log:
            print("step", step, file=log)
        self.saves.append(save(self.run, name or f"step-{step}", size, seed=step))

    def gauges(self):
        time.sleep(0.1)  # A scrape costs the watcher some CPU.
        families = text_string_to_metric_families(self.watcher.get("/metrics")[1])
        return {each.name.removeprefix("ckptsync_"): each.value for family in families for each in family.samples}

    def wait_until_safe(self):
        """Once the watcher has owned up to the save, the first lag of 0 must be the truth."""
        seen = False

        def claims_to_be_safe():
            nonlocal seen
            now = self.gauges()
            seen = seen or now["lag_bytes"] >= TWO_PARTS or now["commits_total"] == len(self.saves)
            return seen and now["lag_seconds"] == 0

        self.watcher.wait_until(claims_to_be_safe, "a lag of 0")
        assert len(committed(self.proxy.upstream)) == len(self.saves)

    def wait_until_tidy(self):
        store = self.proxy.upstream.open()
        self.watcher.wait_until(
            lambda: time.sleep(0.1) or not store.list(keys.PENDING_WORK), "the last steps of a commit"
        )

    def check(self, request, tmp_path):
        self.watcher.stop()
        bucket = self.proxy.upstream
        for number, (entry, files) in enumerate(zip(committed(bucket), self.saves, strict=True)):
            back = restored(bucket, tmp_path / f"back-{number}", entry["id"])
            assert not differing({path: back.get(path) for path in files}, files)
        on_disk, store = tree(self.run), bucket.open()
        assert not differing({path: read(store, path) for path in on_disk}, on_disk)
        assert not unfinished_uploads(request, bucket)


def run_directory(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def has_body(request):
    return request.size > 0


def is_upload(request):
    return request.method in ("PUT", "POST")


def counting(fault, hits):
    return lambda exchange: hits.append(exchange.target) or fault(exchange)


REFUSALS = [(Refuse(500), bool), (Refuse(503), bool), (Refuse(429), bool), (Refuse(409), bool), (ExpiredToken(), bool)]
BREAKS = [(Reset(), bool), (LostReply(), bool), (ErrorInside200(), is_upload), (FlipRequestByte(), has_body)]


@pytest.mark.parametrize("faults", [REFUSALS, BREAKS], ids=["refusals", "breaks"])
def test_every_request_of_a_commit_meets_every_fault(request, cli, s3_proxy, tmp_path, faults):
    job = Job(cli, s3_proxy, run_directory(tmp_path))
    for fault, when in faults:
        hits = []
        s3_proxy.rule = each_once(counting(fault, hits), when)
        job.save()
        job.wait_until_safe()
        job.wait_until_tidy()
        assert any(keys.POINTER in target for target in hits) and any("partNumber" in target for target in hits)
    s3_proxy.rule = each_once(LostReply())
    for _ in range(2):
        job.save(name="last")
        job.wait_until_safe()
        job.wait_until_tidy()
    assert job.watcher.metric("store_requests_total", outcome="error") > 5 * len(faults)
    job.check(request, tmp_path)


def test_hung_requests_and_writes_that_land_late(request, cli, s3_proxy, tmp_path):
    job = Job(cli, s3_proxy, run_directory(tmp_path))
    s3_proxy.rule = each_once(Hang(), lambda each: is_swap(each) or each.query.get("partNumber") == "2")
    job.save()
    job.wait_until_safe()

    late = LateWrite()
    s3_proxy.rule = each_once(late, lambda each: is_upload(each) and "uploads" not in each.query)
    job.save()
    job.wait_until_safe()
    job.wait_until_tidy()
    s3_proxy.heal()
    job.save()
    job.wait_until_safe()
    assert 412 in late.release()  # The old swap, at the least.

    # A swap that lands while the watcher is still sending it again.
    s3_proxy.rule = lambda each: late if is_swap(each) else None
    late.reached.clear()
    job.save()
    job.watcher.wait_until(late.reached.is_set, "the swap")
    assert job.gauges()["lag_seconds"] > 0
    assert late.release()[0] == 200
    s3_proxy.heal()
    job.wait_until_safe()
    job.check(request, tmp_path)


def test_an_outage_shows_in_the_lag_and_is_outlived(request, cli, minio, s3_proxy, tmp_path):
    job = Job(cli, s3_proxy, run_directory(tmp_path), CKPTSYNC_RETRY_FOR="0.1")
    job.save()
    job.wait_until_safe()
    for outage in (Hang(), Refuse(403), "restart"):
        if outage == "restart":
            held = Hold()
            s3_proxy.rule = first(held, is_part, skip=2)
            job.save(FOUR_PARTS)
            job.watcher.wait_until(held.reached.is_set, "the third part")
            minio.stop()
            held.release()
        else:
            s3_proxy.rule = lambda _, fault=outage: fault
            job.save()
        saved = time.time()
        job.watcher.wait_until(lambda: job.gauges()["lag_seconds"] > 4, "the lag to rise")
        now = job.gauges()
        assert now["lag_seconds"] < time.time() - saved + 30
        assert (now["local_step"], now["committed_step"]) == (len(job.saves), len(job.saves) - 1)
        assert now["lag_bytes"] > 0 and job.watcher.get("/healthz")[0] == 200
        minio.start()
        s3_proxy.heal()
        job.wait_until_safe()
    assert job.watcher.events("a request to the store failed", level="warning")
    job.check(request, tmp_path)


def test_credentials_expire_in_the_middle_of_an_upload(request, cli, s3_proxy, tmp_path):
    real, file = s3_proxy.upstream.env, tmp_path / "credentials"
    file.write_text("[default]\naws_access_key_id = shortlived\naws_secret_access_key = shortlived\n")
    parts = []

    def rule(each):
        if "Credential=shortlived/" not in each.headers["authorization"]:
            return None
        parts.extend([each] if is_part(each) else [])
        return ExpiredToken() if len(parts) > 2 else RewriteHeaders({})  # Signed again, with the server's own key.

    s3_proxy.rule = rule
    env = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_SHARED_CREDENTIALS_FILE": str(file)}
    job = Job(cli, s3_proxy, run_directory(tmp_path), **env, CKPTSYNC_CONNECTIONS="1")
    job.save(FOUR_PARTS)
    assert "expired" in job.watcher.wait_for("a request to the store failed")["cause"]
    job.watcher.wait_until(lambda: len(parts) > 2, "the refused part")
    assert job.gauges()["lag_seconds"] > 0
    file.write_text(
        f"[default]\naws_access_key_id = {real['AWS_ACCESS_KEY_ID']}\n"
        f"aws_secret_access_key = {real['AWS_SECRET_ACCESS_KEY']}\n"
    )
    job.wait_until_safe()
    assert sum(is_part(each) and each.status == 200 for each in s3_proxy.requests) == 4
    job.check(request, tmp_path)


def storm(seed, late):
    """Fails a third of all requests, but no one request thrice in a row, which would pass for lasting trouble."""
    chance, failures = random.Random(seed), {}

    def rule(request):
        faults = [Refuse(500), Refuse(503), Refuse(429), Refuse(409), Reset(), LostReply()]
        faults += [CutReply()] if request.method == "GET" else []
        faults += [FlipReplyByte()] * 2 if is_download(request) else []
        faults += [FlipRequestByte()] * 2 if request.size > 2000 else []
        faults += [late] * 2 if is_swap(request) else []
        what = (request.method, request.path, request.key, *request.query.items())
        failures[what] = 0 if failures.get(what, 0) >= 2 or chance.random() > 1 / 3 else failures.get(what, 0) + 1
        return chance.choice(faults) if failures[what] else None

    return rule


@pytest.mark.parametrize(
    ("cloud", "seed"),
    [
        ("gcs", 0),
        pytest.param("azure", 0, marks=pytest.mark.slow),
        *(pytest.param(cloud, seed, marks=pytest.mark.slow) for cloud in ("s3", "gcs", "azure") for seed in (1, 2, 3)),
    ],
)
def test_a_storm_of_faults(request, cli, cloud, seed, tmp_path):
    with Proxy(request.getfixturevalue(f"{cloud}_bucket")) as proxy:
        job, late = Job(cli, proxy, run_directory(tmp_path)), LateWrite()
        proxy.rule = storm(seed, late)
        for name in (None, "last", "last"):
            job.save(name=name)
            job.wait_until_safe()
            late.release()
        job.wait_until_tidy()

        server = request.getfixturevalue({"s3": "minio", "gcs": "gcs_server", "azure": "azurite"}[cloud])
        proxy.rule = each_once(ExpiredToken(), is_part)
        server.stop()
        job.save()
        job.watcher.wait_until(lambda: job.gauges()["lag_seconds"] > 1, "the lag to rise")
        server.start()
        job.wait_until_safe()
        proxy.rule = storm(seed, late)
        job.check(request, tmp_path)
        assert not differing(restored(proxy.bucket, tmp_path / "back", everything=True), tree(job.run))


@pytest.fixture
def synced(cli, s3_proxy, tmp_path):
    run = run_directory(tmp_path)
    save(run, "step-1", TWO_PARTS)
    for number in range(5):
        (run / f"worker{number}.log").write_text(f"line {number}\n")
    cli.on(s3_proxy.upstream).with_env(**MARKED).sync(run)
    return tree(run)


def test_a_restore_meets_every_fault(cli, s3_proxy, synced, tmp_path):
    def is_later_page(each):
        return "continuation-token" in each.query

    def paged(rule):
        return lambda each: rule(each) or (SmallPages() if "list-type" in each.query else None)

    faults = [(Refuse(503), bool), (ExpiredToken(), is_download), (Reset(), bool), (FlipReplyByte(), is_download)]
    faults += [(CutReply(), lambda each: each.method == "GET"), (Refuse(500), is_later_page)]
    for number, (fault, when) in enumerate(faults):
        hits = []
        s3_proxy.rule = paged(each_once(counting(fault, hits), when))
        assert not differing(restored(s3_proxy.bucket, tmp_path / f"back-{number}"), synced)
        assert hits

    s3_proxy.rule = paged(lambda each: Refuse(500) if is_later_page(each) else None)
    failed = cli.on(s3_proxy.bucket).resume(tmp_path / "resumed", "--retry-for", 1, code=1)
    assert failed.stdout == "" and failed.events("gave up")
