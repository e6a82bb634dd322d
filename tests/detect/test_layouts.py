"""Every layout: a whole save is finished and rightly described, and no save cut short ever is."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest

from ckptsync.detect import belongs_to_series
from ckptsync.detect.model import Detected
from tests.detect.bench import SETTLE, Bench
from tests.support import layouts
from tests.support.layouts import Writer

pytestmark = pytest.mark.quick

FOR_EVER = 1e6


@dataclass(frozen=True)
class Case:
    write: Writer
    layout: str
    path: str
    """At step 200."""
    series: str
    markers: tuple[str, ...] = ()
    pointers: tuple[str, ...] = ()
    is_prompt: bool = True
    """Even its first save needs no settle time."""
    is_guessed: bool = False
    """A first save that is killed between two files looks finished."""
    others: tuple[str, ...] = ()
    """What the same call writes that is not part of this save."""
    rules: dict[str, tuple[str, ...]] = field(default_factory=dict)


GUESSED = {"is_prompt": False, "is_guessed": True}
HF = ("huggingface", "checkpoint-200", "checkpoint-*", ("trainer_state.json",))
MEGATRON = ("megatron", "iter_0000200", "iter_*")
TRACKER = ("latest_checkpointed_iteration.txt",)
DEEPSPEED = ("deepspeed", "global_step200", "global_step*", (), ("latest",))
CASES = {
    "torch in place": Case(layouts.torch_in_place, "file", "last.pt", "last.pt"),
    "torch by rename": Case(layouts.torch_by_rename, "file", "step_000200.pt", "step_*.pt"),
    "numbered pair": Case(layouts.numbered_pair, "files", "model_200.pt", "model_*.pt", **GUESSED),
    "fixed pair": Case(layouts.fixed_pair, "files", "model.pt", "model.pt", **GUESSED),
    "plain directory": Case(layouts.plain_directory, "directory", "step_200", "step_*", **GUESSED),
    "fixed directory": Case(layouts.fixed_directory, "directory", "last", "last", **GUESSED),
    "opaque directory": Case(layouts.opaque_directory, "directory", "200", "*", **GUESSED),
    "opaque file": Case(layouts.opaque_file, "file", "checkpoint-200.bin", "checkpoint-*.bin", **GUESSED),
    "odd suffix": Case(layouts.odd_suffix, "file", "agent_200.chk", "agent_*.chk"),
    "named in a file": Case(
        layouts.named_in_a_file,
        "file",
        "experiments/chkpts/run.2024_0527_0200_49.preempt",
        "experiments/chkpts/run.*_*_*_*.preempt",
        pointers=("preempt/run.dat",),
    ),
    "marker": Case(layouts.marked_directory, "marker", "step_200", "step_*", ("DONE",), rules={"markers": ("DONE",)}),
    "dcp": Case(layouts.dcp, "dcp", "step-200", "step-*", (".metadata",)),
    "dcp parts": Case(
        layouts.dcp_parts, "directory", "step_200", "step_*", ("model/.metadata", "optimizer/.metadata"), **GUESSED
    ),
    "torchtitan": Case(layouts.torchtitan, "dcp", "checkpoint/step-200", "checkpoint/step-*", (".metadata",)),
    "torchsnapshot": Case(layouts.torchsnapshot, "torchsnapshot", "200", "*", (".snapshot_metadata",)),
    "huggingface": Case(layouts.huggingface, *HF),
    "huggingface sharded": Case(partial(layouts.huggingface, shards=2), *HF),
    "huggingface 3 ranks": Case(partial(layouts.huggingface, ranks=3), *HF),
    "accelerate": Case(
        layouts.accelerate, "accelerate", "checkpoints/checkpoint_200", "checkpoints/checkpoint_*", is_prompt=False
    ),
    "lightning": Case(
        layouts.lightning,
        "lightning",
        "checkpoints/epoch=0-step=200-val_loss=0.005.ckpt",
        "checkpoints/epoch=*-step=*-val_loss=*.ckpt",
        pointers=("checkpoints/last.ckpt",),
    ),
    "nemo": Case(
        layouts.nemo,
        "nemo",
        "checkpoints/gpt--val_loss=0.50-step=200.ckpt",
        "checkpoints/gpt--val_loss=*-step=*.ckpt",
        is_prompt=False,
    ),
    "orbax": Case(layouts.orbax, "orbax", "200", "*", ("_CHECKPOINT_METADATA", "commit_success.txt")),
    "composer": Case(
        layouts.composer,
        "composer",
        "ep0-ba200-rank0.pt",
        "ep*-ba*-rank*.pt",
        pointers=("latest-rank0.pt", "latest-rank1.pt"),
        is_prompt=False,
    ),
    "keras": Case(layouts.keras_model, "keras", "epoch-200.keras", "epoch-*.keras"),
    "keras backup": Case(
        layouts.keras_backup,
        "keras",
        "backup/latest.weights.h5",
        "backup/latest.weights.h5",
        ("backup/training_metadata.json",),
    ),
    "tensorflow": Case(
        layouts.tensorflow, "tensorflow", "ckpt-200.index", "ckpt-*.index", ("ckpt-200.index",), ("checkpoint",)
    ),
    "deepspeed": Case(layouts.deepspeed, *DEEPSPEED, is_prompt=False),
    "deepspeed, no barrier": Case(partial(layouts.deepspeed, barrier=False), *DEEPSPEED, **GUESSED),
    "megatron": Case(layouts.megatron, *MEGATRON, pointers=TRACKER),
    "megatron sharded": Case(layouts.megatron_sharded, *MEGATRON, (".metadata",), TRACKER),
    "ray": Case(
        layouts.ray,
        "ray",
        layouts.ray_name(200),
        "checkpoint_*-*-*_*-*-*",
        pointers=("checkpoint_manager_snapshot.json",),
    ),
    "ultralytics": Case(
        layouts.ultralytics,
        "file",
        "train2/weights/last.pt",
        "train2/weights/last.pt",
        others=("train2/weights/best.pt", "train2/results.csv"),
    ),
    "timm": Case(
        layouts.timm, "file", "last.pth.tar", "last.pth.tar", others=("checkpoint-200.pth.tar", "model_best.pth.tar")
    ),
    "fairseq": Case(
        layouts.fairseq,
        "file",
        "checkpoint_last.pt",
        "checkpoint_last.pt",
        others=("checkpoint_1_200.pt", "checkpoint_best.pt"),
    ),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_a_whole_save_is_finished_and_described(case: Case, tmp_path: Path) -> None:
    bench = Bench(tmp_path, **case.rules)
    bench.do(case.write(tmp_path, 200), watching=True)
    if not case.is_prompt:
        assert bench.save(case.path).state == "settling"
        assert bench.detect().recheck_at == pytest.approx(bench.now + SETTLE, abs=0.1)
        bench.now += SETTLE
    save, nodes = bench.save(case.path), bench.scan().nodes

    assert (save.state, save.layout, save.series) == ("finished", case.layout, case.series)
    assert (save.step, save.role) == (200, "resume")
    assert tuple(marker.removeprefix(case.path + "/") for marker in save.markers) == case.markers
    assert tuple(pointer.path for pointer in save.pointers) == case.pointers
    assert all(pointer.names[0] == case.path for pointer in save.pointers)
    above = {path for path in nodes if any(own.startswith(path + "/") for own in (case.path, *case.pointers))}
    assert list(save.files) == sorted(nodes.keys() - above - {*case.pointers, *case.others})
    assert save.finished_ns == max(nodes[path].mtime_ns for path in save.files if nodes[path].kind == "file")
    assert belongs_to_series(case.path, {save.series})
    assert bench.cold_detect().saves == bench.detect().saves or not case.is_prompt or case.others


@every_case
@pytest.mark.parametrize("history", ["first save", "next save", "rewrite"])
def test_a_save_cut_short_is_never_finished(case: Case, history: str, tmp_path: Path) -> None:
    bench = Bench(tmp_path, **case.rules)
    if history != "first save":
        bench.do(case.write(tmp_path, 100 if history == "next save" else 200, seed=1))
        bench.commit()
    earlier = list(bench.committed.values())
    judged = []

    def note(detected: Detected) -> None:
        judged.extend(bench.known(save) for save in detected.saves if save.state == "finished")

    for _ in case.write(tmp_path, 200):
        bench.tick()
        if history == "first save" and case.is_guessed:
            note(bench.detect())
        else:
            note(bench.cold_detect(after=FOR_EVER))
            note(bench.cold_detect(trainer="stopped"))
            note(bench.detect(after=0 if history == "first save" else 2 * SETTLE))
    bench.commit()

    whole = [known.files for known in (*earlier, *bench.committed.values())]
    assert bench.committed[case.path] not in earlier
    assert [known.files for known in judged if known.files not in whole] == []


@every_case
def test_no_file_of_a_later_save_is_ever_loose(case: Case, tmp_path: Path) -> None:
    bench = Bench(tmp_path, **case.rules)
    bench.do(case.write(tmp_path, 100))
    bench.commit()
    for _ in case.write(tmp_path, 200):
        bench.tick()
        assert set(bench.detect().loose) <= set(case.others)
        assert set(bench.cold_detect().loose) <= set(case.others)


@every_case
def test_rotation_leaves_remains_and_nothing_else(case: Case, tmp_path: Path) -> None:
    bench = Bench(tmp_path, **case.rules)
    bench.do(case.write(tmp_path, 200))
    bench.commit()
    files = bench.save(case.path).files
    for path in reversed(files) if len(files) % 2 else sorted(files, key=lambda p: (-p.count("/"), p)):
        bench.do(layouts.remove(tmp_path / path))
        for detected in (bench.detect(), bench.cold_detect(after=FOR_EVER)):
            left = {path for path in files if (tmp_path / path).is_file()}
            assert {save.path for save in detected.saves} <= set(case.others)
            assert left <= {path for save in detected.remains for path in save.files}
            assert not set(detected.loose) & set(files)
