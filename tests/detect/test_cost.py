"""The work of detection, in calls and reads, grows no faster than the directory, and is spared when nothing moves."""

import cProfile
import io
import json
import pstats
from dataclasses import replace

import pytest

from ckptsync.detect import Detector
from ckptsync.detect.model import Context, Rules
from ckptsync.disk.scan import Node, Scan
from tests.support import files, layouts

WEIGHTS = files.torch_zip(0)
TRAINER = ("model.safetensors", "optimizer.pt", "rng_state.pth")
PART = {"__0_0.distcp": b"data", ".metadata": files.dcp_metadata({"__0_0.distcp": 4})}


def letters(number):
    return "".join(chr(ord("j") + int(digit)) for digit in str(number))


def ray(count):
    results = [{"checkpoint_dir_name": layouts.ray_name(step)} for step in range(count)]
    snapshot = json.dumps({"checkpoint_results": results, "latest_checkpoint_result": results[-1]}).encode()
    saves = {f"{layouts.ray_name(step)}/model.pt": WEIGHTS for step in range(count)}
    return saves | {"checkpoint_manager_snapshot.json": snapshot}


def each(*patterns):
    def content(path):
        return b"{}" if path.endswith(".json") else PART.get(path.rpartition("/")[2], WEIGHTS)

    def contents(count):
        paths = (pattern.format(n=n, word=letters(n)) for n in range(count) for pattern in patterns)
        return {path: content(path) for path in paths}

    return contents


DIRECTORIES = {
    "files among samples": each("model_{n}.pt", "sample_{n}.png", "notes/{n}.txt"),
    "trainer checkpoints": each(*(f"checkpoint-{{n}}/{name}" for name in (*TRAINER, "trainer_state.json"))),
    "plain directories": each("step_{n}/model.pt", "step_{n}/optim.pt"),
    "ranks in a directory": each("step_1/rank_{n}.pt"),
    "ranks side by side": each("model_5_rank{n}.pt", "meta_5_rank{n}.json"),
    "parts": each(*(f"step_1/part_{{n}}/{name}" for name in PART)),
    "trials": each("trial_{n}/last.pt", "trial_{n}/best.pt"),
    "names with no number": each("{word}.pt", "{word}.json"),
    "one epoch": each("epoch=1-loss=0.{n}.ckpt", "epoch=1-loss=0.{n}.json"),
    "ray": ray,
}


class Directory:
    def __init__(self, contents):
        self.contents, self.reads, nodes = contents, 0, {}
        for position, (path, data) in enumerate(contents.items()):
            nodes[path] = Node("file", len(data), 10**18 + position * 10**6, 0o644, 0.0)
            while path := path.rpartition("/")[0]:
                nodes.setdefault(path, Node("dir", 0, 10**18, 0o755, 0.0))
        self.scan = Scan("/run", 1000.0, nodes)
        self.detector = Detector(Rules(), self.open)

    def open(self, path):
        self.reads += 1
        return io.BytesIO(self.contents[path])

    def calls_in_a_detection(self):
        profile = cProfile.Profile()
        self.detected = profile.runcall(self.detector.detect, self.scan, Context())
        return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("contents", DIRECTORIES.values(), ids=DIRECTORIES)
@pytest.mark.parametrize("count", [200, pytest.param(8000, marks=pytest.mark.slow)])
def test_four_times_the_files_take_four_times_the_work(contents, count):
    small, large = Directory(contents(count // 4)), Directory(contents(count))
    assert large.calls_in_a_detection() < 5 * small.calls_in_a_detection()
    assert {save.state for save in large.detected.saves} == {"finished"}


@pytest.mark.quick
def test_a_directory_in_which_only_a_log_grows_is_neither_read_nor_judged_again():
    directory = Directory(DIRECTORIES["trainer checkpoints"](20) | {"train.log": b"step 1\n"})
    nodes = directory.scan.nodes
    directory.calls_in_a_detection()
    reads = directory.reads
    judging = directory.calls_in_a_detection()
    directory.calls_in_a_detection()

    grown = replace(nodes["train.log"], size=14, changed_at=1001.0)
    directory.scan = Scan("/run", 1001.0, nodes | {"train.log": grown})
    assert directory.calls_in_a_detection() < judging / 20
    assert directory.reads == reads

    rewritten = replace(nodes["checkpoint-3/optimizer.pt"], mtime_ns=2 * 10**18, changed_at=1002.0)
    directory.scan = Scan("/run", 1002.0, nodes | {"checkpoint-3/optimizer.pt": rewritten})
    directory.calls_in_a_detection()
    assert [save.path for save in directory.detected.saves if save.state != "finished"] == ["checkpoint-3"]
