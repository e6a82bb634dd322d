"""Every layout's fixture through the real commands: all in one run directory, each in a folder of its own."""

import json
import re
import shutil
import threading
import time

import pytest

from tests.detect.test_layouts import CASES
from tests.support import layouts
from tests.support.cli import tree
from tests.support.objects import read
from tests.support.proxy import Proxy

pytestmark = pytest.mark.timeout(600)

FOLDERS = {
    name.title().replace(" ", "").replace(",", "").replace("3", ""): c for name, c in CASES.items() if not c.rules
}
SIGNALLED = {folder: case for folder, case in FOLDERS.items() if case.markers or case.pointers}


def save_all(cases, run, step, seed=0):
    for folder, case in cases.items():
        (run / "work" / f"trial_{folder}").mkdir(parents=True, exist_ok=True)
        layouts.finish(case.write(run / "work" / f"trial_{folder}", step, seed))


def count(operations):
    return sum(1 for _ in operations)


@pytest.mark.parametrize("disk", ["wiped", "kept"])
def test_after_a_kill_in_every_save_the_trainers_find_what_they_had_before(disk, cli, local_bucket, tmp_path):
    ckptsync, run = cli.on(local_bucket), tmp_path / "disk/run"
    save_all(FOLDERS, run, 100)
    ckptsync.sync(run)
    before = tree(run)

    for folder, case in FOLDERS.items():
        root, rehearsal = run / "work" / f"trial_{folder}", tmp_path / folder
        shutil.copytree(root, rehearsal, symlinks=True)
        saving = case.write(root, 200)
        for _ in range(count(case.write(rehearsal, 200)) // 3 or 1):
            next(saving)
        saving.close()
    torn = tree(run)
    ckptsync.sync(run)
    if disk == "wiped":
        shutil.rmtree(run.parent)
    ckptsync.resume(run)

    assert torn != before
    assert without_litter(tree(run)) == without_litter(before)


def without_litter(files):
    """Logs move on, and what is excluded is left as it is."""
    return {path: data for path, data in files.items() if not re.search(r"\.csv$|tmp|-unfinished$", path)}


class Reader:
    """Looks at the bucket after every write, and lets markers and pointers overtake data if they are sent with it."""

    def __init__(self, bucket):
        self.store, self.prefix = bucket.open(), bucket.spec().location.prefix
        self.lock, self.objects = threading.Lock(), {}
        self.vouchers = {}
        """By a marker's or pointer's key and bytes: each set of objects that it may stand for."""
        self.seen, self.early = set(), []

    def learn(self, run, plan):
        on_disk = tree(run)
        for path, target in list(on_disk.items()):
            if isinstance(target, str):
                on_disk[f"{path}.symlink"] = f"{self.prefix}{path.rpartition('/')[0]}/{target}".encode()
        saves = {save["path"]: save for save in plan["checkpoints"]}
        for save in saves.values():
            for position, marker in enumerate(save["markers"]):
                # A part's marker speaks for that part; a later marker need not be there yet.
                scope = marker.rpartition("/")[0] + "/"
                vouched = [p for p in save["files"] if p.startswith(scope) and p not in save["markers"][position:]]
                self.vouchers.setdefault((marker, on_disk[marker]), []).append({p: on_disk[p] for p in vouched})
        for pointer in plan["pointers"]:
            key = pointer["path"] + ".symlink" * (pointer["kind"] == "symlink")
            named = {path: on_disk[path] for name in pointer["names"] for path in saves[name]["files"]}
            self.vouchers.setdefault((key, on_disk[key]), []).append(named)

    def rule(self, request):
        def write_then_look(exchange):
            if not any(request.key == key for key, _ in self.vouchers):
                time.sleep(0.02)
            with self.lock:
                reply = exchange.forward()
                self.scan(request.key)
            return reply

        return write_then_look if request.is_write and not request.key.startswith(".ckptsync/") else None

    def scan(self, written):
        if self.store.stat(written):
            self.objects[written] = read(self.store, written)
        else:
            self.objects.pop(written, None)
        for voucher in self.objects.items() & self.vouchers.keys():
            self.seen.add(voucher)
            if not any(vouched.items() <= self.objects.items() for vouched in self.vouchers[voucher]):
                self.early.append((voucher[0], f"after the write of {written}"))


def test_a_reader_never_sees_a_marker_or_pointer_before_what_it_vouches_for(cli, s3_bucket, tmp_path):
    run, reader = tmp_path / "run", Reader(s3_bucket)
    with Proxy(s3_bucket, reader.rule) as proxy:
        ckptsync = cli.on(proxy.bucket)
        for step, seed in ((100, 0), (200, 0), (200, 1)):
            save_all(SIGNALLED, run, step, seed)
            reader.learn(run, json.loads(cli.run("plan", run, "--json").stdout))
            ckptsync.sync(run)
    assert reader.early == []
    assert reader.seen == reader.vouchers.keys()


def test_composers_link_is_an_object_that_holds_its_targets_name(cli, s3_bucket, tmp_path):
    ckptsync, store = cli.on(s3_bucket), s3_bucket.open()
    layouts.finish(layouts.composer(tmp_path / "run", 4, ranks=1))
    ckptsync.sync(tmp_path / "run")
    # Composer looks the name up from the bucket's root.
    prefix = s3_bucket.spec().location.prefix
    assert prefix and read(store, "latest-rank0.pt.symlink") == f"{prefix}ep0-ba4-rank0.pt".encode()
    assert read(store, "ep0-ba4-rank0.pt") == (tmp_path / "run/latest-rank0.pt").read_bytes()
    assert ckptsync.restored() == tree(tmp_path / "run")
