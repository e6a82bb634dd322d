"""Whatever a bucket holds, a restore refuses what is not valid, and touches nothing outside its directory."""

import hashlib
import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from ckptsync.base import paths
from ckptsync.errors import CkptsyncError, Damaged
from ckptsync.format import keys
from ckptsync.format.documents import NewerFormat
from ckptsync.format.manifest import Manifest
from ckptsync.format.pointer import Pointer
from tests.faults.rig import restored
from tests.support.cli import tree
from tests.support.objects import put

DATA = b"weights"
HASH = hashlib.sha256(DATA).hexdigest()


def file(path, **changes):
    return {"path": path, "kind": "file", "size": len(DATA), "mode": 0o644, "mtime_ns": 1, "sha256": [HASH]} | changes


def link(path, target, **changes):
    return {"path": path, "kind": "symlink", "target": target, "mode": 0o777, "mtime_ns": 1} | changes


def manifest_of(files):
    return {"id": "1-a", "path": "c-1", "step": 1, "layout": "unknown", "evidence": "", "files": files}


def forge(bucket, *more, manifest=(), entry=(), pointer=(), trainer_pointer=None):
    """Writes a run by hand, with right hashes throughout. With no changes it is valid."""
    store = bucket.open()

    def stored(key, document):
        data = json.dumps(document).encode()
        put(store, key(hashlib.sha256(data).hexdigest()), data)
        return hashlib.sha256(data).hexdigest()

    put(store, "c-1/weights", DATA)
    whole = manifest_of([file("c-1/weights"), *more]) | dict(manifest)
    listed = {"id": "1-a", "path": whole["path"], "step": 1, "series": "c-*", "role": "resume", "order": [1, 1]}
    listed |= {"size": 7, "finished_ns": 1, "committed_at": 1, "manifest": keys.manifest("1-a")}
    listed["manifest_sha256"] = stored(lambda _: keys.manifest("1-a"), whole)
    if trainer_pointer:
        document = {"path": "latest", "kind": "file", "mode": 0o644, "mtime_ns": 1, "names": ["c-1"]} | trainer_pointer
        sha256 = stored(lambda sha256: keys.trainer_pointer("1-a", sha256), document)
        listed["pointers"] = [{"path": document["path"], "mtime_ns": 1, "sha256": sha256}]
    listed |= dict(entry)
    run = {"run": "a", "epoch": 1, "nonce": "a", "members": ["a"], "checkpoint": listed, "history": [listed]}
    stored(lambda _: keys.POINTER, run | dict(pointer))


@pytest.fixture
def target(tmp_path):
    """Afterwards, nothing around it may have changed, and no link in it may lead out."""
    target = tmp_path / "a/b/target"
    target.mkdir(parents=True)
    (tmp_path / "a/b/precious").write_bytes(b"precious")

    def around():
        own = (target, target.with_name(".target.ckptsync"))
        others = (path for path in tmp_path.rglob("*") if not any(map(path.is_relative_to, own)))
        return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in others}

    before = around()
    yield target
    assert around() == before
    assert [path for path in target.rglob("*") if not Path(os.path.realpath(path)).is_relative_to(target)] == []


@pytest.mark.quick
def test_a_run_written_by_hand_restores(local_bucket, target):
    links = [link("c-1/root", ".."), link("c-1/again", "root/c-1/weights"), link("c-1/loop", "loop")]
    forge(local_bucket, *links, trainer_pointer={"text": "c-1"})
    assert restored(local_bucket, target).items() >= {"c-1/weights": DATA, "latest": b"c-1"}.items()
    assert (target / "c-1/again").read_bytes() == DATA


MEMBERS = {
    "parent": [file("../precious")],
    "parent inside": [file("c-1/../../precious")],
    "absolute": [file("/precious")],
    "empty": [file("")],
    "nul": [file("c-1/a\0b")],
    "no bytes spell it": [file("c-1/\ud800")],
    "long": [file("a/" * 3000 + "a")],
    "twice": [file("c-1/weights")],
    "below a file": [file("c-1/weights/a")],
    "link out": [link("c-1/out", "../../precious")],
    "absolute link": [link("c-1/out", "/")],
    "empty link": [link("c-1/out", "")],
    "link with no bytes": [link("c-1/out", "\ud800/..")],
    "chain of links": [link("c-1/root", ".."), link("c-1/out", "root/../precious")],
    "through a link": [link("c-1/root", ".."), file("c-1/root/a")],
    "through another node's link": [link("c-1/root", "..", node=1), file("c-1/root/a")],
    "device": [file("c-1/a", kind="device")],
    "setuid": [file("c-1/a", mode=0o4755)],
    "negative size": [file("c-1/a", size=-1)],
    "absurd size": [file("c-1/a", size=1 << 70)],
    "too few hashes": [file("c-1/a", size=1 << 40)],
    "tiny blocks": [file("c-1/a", block_size=1, sha256=[HASH] * 7)],
    "absurd time": [file("c-1/a", mtime_ns=1 << 70)],
}
OTHERS = {
    "checkpoint outside": {"manifest": {"path": "../precious"}},
    "checkpoint below a link": {
        "manifest": {"path": "a/up", "files": [link("a", "d/e/f"), link("d/e/f/up", "../../..")]}
    },
    "marker outside": {"manifest": {"markers": ["../precious"]}},
    "another's manifest": {"manifest": {"id": "1-b"}},
    "no files": {"manifest": {"files": []}},
    "absurd count": {"manifest": {"files": [{}] * 600_000}},
    "id outside": {"entry": {"id": "../../a"}},
    "need outside": {"entry": {"needs": [".."]}},
    "absurd date": {"entry": {"committed_at": 1e300}},
    "not a number": {"entry": {"metrics": {"loss": float("nan")}}},
    "latest unlisted": {"pointer": {"checkpoint": None}},
    "history emptied": {"pointer": {"history": []}},
    "missing page": {"pointer": {"pages": [{"id": "a", "sha256": HASH}]}},
    "absurd pages": {"pointer": {"pages": [{"id": "a", "sha256": HASH}] * 20_000}},
    "trainer pointer outside": {"trainer_pointer": {"path": "../precious", "text": "c-1"}},
}


@pytest.mark.quick
@pytest.mark.parametrize("case", [*MEMBERS, *OTHERS])
def test_what_is_not_valid_is_refused_before_anything_is_written(local_bucket, target, case):
    forge(local_bucket, *MEMBERS.get(case, ()), **OTHERS.get(case, {}))
    with pytest.raises(Damaged, match=r"\.ckptsync/|a page of the history") as raised:
        restored(local_bucket, target)
    assert len(str(raised.value)) < 1000
    assert not list(target.iterdir())


@pytest.mark.quick
@pytest.mark.parametrize("text", ["../precious", "/", "c-1/root/../precious"])
def test_a_trainer_pointer_that_leads_out_is_left_out(local_bucket, target, text):
    forge(local_bucket, link("c-1/root", ".."), trainer_pointer={"kind": "symlink", "text": text})
    assert list(restored(local_bucket, target)) == ["c-1/root", "c-1/weights"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("member", "trainer_pointer", "cause"),
    [
        (file("c-1/a", size=5 << 40, block_size=5 << 40), None, "more bytes"),
        (file(".ckptsync-restore/a"), None, "keeps that name"),
        (file("n" * 300), None, "too long"),
        (file("a/" * 1500 + "a"), None, "too long"),
        (link("c-1/a", "weights"), {"text": "\ud800"}, "not that of any file"),
        (link("here", "."), {"path": "here/latest", "text": "c-1"}, "only into real directories"),
    ],
    ids=["no room", "our own name", "long name", "deep", "no bytes spell it", "below a link"],
)
def test_what_cannot_be_written_is_named(local_bucket, target, member, trainer_pointer, cause):
    forge(local_bucket, member, trainer_pointer=trainer_pointer)
    with pytest.raises(CkptsyncError, match=cause):
        restored(local_bucket, target)


@pytest.mark.quick
def test_nothing_is_written_through_a_link_that_was_there(local_bucket, target):
    forge(local_bucket)
    (target / "c-1").symlink_to("..")
    with pytest.raises(CkptsyncError, match="only into real directories"):
        restored(local_bucket, target)
    (target / "c-1").unlink()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        (b"[]", "not valid"),
        (b"[" * 50_000, "not JSON"),
        (b'{"seq":' + b"9" * 100_000 + b"}", "not JSON"),
        (b'{"history":[' + b"{}," * 1_000_000 + b"{}]}", "too many values"),
        (b" " * (Pointer.size_limit + 1), "the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pointer_that_is_not_one_is_damage_and_not_an_empty_run(local_bucket, target, data, cause):
    put(local_bucket.open(), keys.POINTER, data)
    with pytest.raises(Damaged, match=cause):
        restored(local_bucket, target)


@pytest.mark.quick
def test_a_later_format_asks_for_an_upgrade(local_bucket, target):
    forge(local_bucket, pointer={"format": 99})
    with pytest.raises(NewerFormat, match="upgrade"):
        restored(local_bucket, target)


@pytest.mark.quick
def test_a_long_list_is_judged_no_further_than_its_first_flaw():
    data = json.dumps(manifest_of([file("a", sha256=[0] * 1000)] * 10)).encode()
    with pytest.raises(Damaged) as raised:
        Manifest.decode(data, "it")
    assert raised.value.__cause__.error_count() <= 2


@pytest.mark.quick
def test_names_full_of_commas_do_not_make_a_manifest_unreadable():
    manifest = Manifest.model_validate(manifest_of([file(f"{number}{',' * 200}") for number in range(2000)]))
    assert Manifest.decode(manifest.encode(), "it") == manifest


@pytest.mark.quick
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.dictionaries(
        st.sampled_from(["a", "b", "d/a", "d/b"]),
        st.lists(st.sampled_from(["..", ".", "a", "b", "d"]), min_size=1, max_size=4).map("/".join),
        min_size=2,
    )
)
def test_no_chain_of_accepted_links_leads_out(tmp_path_factory, links):
    root = tmp_path_factory.mktemp("links")
    (root / "d").mkdir()
    (root / "d/up").symlink_to("..")
    for path, text in links.items():
        text = text.replace("b", "d/up") if path == "a" else text
        if paths.link_stays_inside(path, text):
            (root / path).symlink_to(text)
    for path in links:
        assert not (root / path).exists() or (root / path).resolve().is_relative_to(root)


ODD_OBJECTS = {
    "../precious": b"x",
    "%~2E%~2E/precious": b"x",
    "%~2Fprecious": b"x",
    "a%~00b": b"x",
    "a//b": b"x",
    "n" * 300: b"x",
    f"new/{'n' * 300}": b"x",
    ".symlink": b"x",
    ".ckptsync-restore/a": b"x",
    "c-1/weights/below": b"x",
    "c-1/weights.symlink": b"elsewhere",
    "root.symlink": b".",
    "root/below.symlink": b"..",
    "chain.symlink": b"c-1/root/../precious",
    "out.symlink": b"..",
    "train.log.symlink": b"../precious",
    "absolute.symlink": b"/",
}


def test_loose_objects_with_odd_keys_write_nothing_outside_and_stop_nothing(gcs_bucket, gcs_contents, target):
    forge(gcs_bucket, link("c-1/root", ".."))
    for key, data in {**ODD_OBJECTS, "z.log": b"a log"}.items():
        gcs_contents.write(f"runs/a/{key}", data, {}, {})
    with capture_logs() as lines:
        assert restored(gcs_bucket, target).items() >= {"c-1/weights": DATA, "z.log": b"a log"}.items()
    # A loose link may lead anywhere, as one to a data set does, but never without a word.
    announced = {line["path"] for line in lines if "leads out" in line["event"]}
    assert announced == {"absolute", "chain", "out", "train.log"}
    gcs_contents.write("runs/a/out/precious", b"overwritten", {}, {})
    restored(gcs_bucket, target)
    for path in announced:
        (target / path).unlink()


def test_the_commands_exit_6(cli, local_bucket, target):
    forge(local_bucket, file("../precious\x1b[2J"))
    ckptsync = cli.on(local_bucket).with_env(CKPTSYNC_LOG_FORMAT="text")
    for process in (ckptsync.resume(target, code=6), ckptsync.run("verify", local_bucket.url, code=6)):
        assert "leaves the run directory" in process.stdout + process.stderr
        assert "\x1b" not in process.stdout + process.stderr
    assert not tree(target)
