"""The store fails at each request of a commit in turn, the watcher is killed, and another is started."""

import asyncio
import itertools
import shutil
import threading

import pytest

from ckptsync.daemon.reader import reader
from ckptsync.history.choose import Ask
from ckptsync.settings.loading import checked
from tests.daemon.runs import MIB, flush, is_part, save_shards, slow
from tests.support.cli import tree
from tests.support.proxy import Reset


class Cut:
    """A rule: from its `nth` request on, the store is out of reach. That one request may still take effect."""

    def __init__(self, nth: int, takes_effect: bool) -> None:
        self._before, self._takes_effect = nth, takes_effect
        self._has_swapped = False
        self.happened = threading.Event()
        self.commit_ended = threading.Event()
        self.stored: set[str] = set()
        """The keys of the shards that the server had taken whole."""

    def __call__(self, request):
        self._before -= 1
        if self._before < -1:
            return Reset()
        is_the_one = self._before == -1
        self._has_swapped |= request.is_write and request.key == ".ckptsync/latest"

        def fault(exchange):
            reply = exchange.forward() if self._takes_effect or not is_the_one else None
            if reply and reply.status == 200 and ends_a_shard(request):
                self.stored.add(request.key)
            if is_the_one:
                self.happened.set()
            elif self._has_swapped and request.method == "DELETE" and "/notes/" in request.key:
                self.commit_ended.set()
            return None if is_the_one else reply

        return fault


def sends_a_shard(request) -> bool:
    return request.method == "PUT" and request.key.endswith(".distcp") and request.size > 0


def ends_a_shard(request) -> bool:
    is_complete = request.method == "POST" and "uploadId" in request.query
    return is_complete or (sends_a_shard(request) and not is_part(request))


@pytest.fixture
def restored(s3_bucket, tmp_path):
    """A real restore, with its worker kept from one call to the next."""
    settings = checked(dest=s3_bucket.url, endpoint_url=s3_bucket.spec().endpoint_url, workers=1)
    with asyncio.Runner() as runner, reader(settings) as source:

        def restore():
            runner.run(source.restore(tmp_path / "restored", Ask()))
            found = tree(tmp_path / "restored")
            shutil.rmtree(tmp_path / "restored")
            return found

        yield restore


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("takes_effect", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("name", ["step-{}", slow("last")])
def test_a_restore_gives_the_old_checkpoint_or_the_new_and_nothing_finished_is_sent_again(
    proxied, s3_proxy, s3_bucket, restored, run, name, takes_effect
):
    options = ("--workers", 1, "--heartbeat", 40)  # A beat would be counted among the commit's requests.
    store = s3_bucket.open()
    old = save_shards(run, name.format(0), sizes=(9, 9))
    watcher = proxied.watch(run, *options)
    flush(run)
    outcomes, spared = [], 0
    for nth in itertools.count():
        s3_proxy.rule = cut = Cut(nth, takes_effect)
        new = save_shards(run, name.format(nth + 1), nth, sizes=(8 * MIB, 900))
        watcher.wait_until(lambda cut=cut: cut.happened.is_set() or cut.commit_ended.is_set(), "the commit to fail")
        watcher.kill()
        found = restored()
        assert found in (old, new), f"after a cut at request {nth}"
        outcomes.append("new" if found == new else "old")

        stored, seen = set(cut.stored), len(s3_proxy.requests)
        s3_proxy.heal()
        (run / name.format(nth + 1)).touch()  # A scan may look at a directory just before its last file is made.
        watcher = proxied.watch(run, *options)
        flush(run)
        assert restored() == new, f"after a cut at request {nth} and a restart"
        assert {path: store.get(path, 0, 9 * MIB)[0] for path in new} == new
        since = s3_proxy.requests[seen:]
        told = "\n".join([*(f"{request.method} {request.key} {request.status}" for request in since), watcher.stderr])
        assert stored.isdisjoint(request.key for request in since if sends_a_shard(request)), told
        spared += len(stored)
        if cut.commit_ended.is_set():
            break
        old = new
    assert outcomes.count("old") >= 8 and outcomes.count("new") >= 3 and spared
    assert not store.list(".ckptsync/notes/")
