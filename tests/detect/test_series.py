"""Which numbers of a name count progress, and which say what model it is."""

from pathlib import Path

import pytest

from ckptsync.detect.numbers import epoch_in, guessed_step, serial_number, series_now, series_of
from tests.detect.bench import SETTLE, Bench

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("name", "series", "step"),
    [
        ("best_model_fold0.pt", "best_model_fold0.pt", None),
        ("bestModelFold_2.pt", "bestModelFold_2.pt", None),
        ("model_fold0_epoch3.pt", "model_fold0_epoch*.pt", 3),
        ("model_100_seed_42.h5", "model_*_seed_42.h5", 100),
        ("stage1_step500", "stage1_step*", 500),
        ("client_id_3.pt", "client_id_3.pt", None),
        ("agent_1.pt", "agent_1.pt", None),
        ("agent_5000.pt", "agent_*.pt", 5000),
        ("resnet50.pt", "resnet50.pt", None),
        ("unet256_100.pt", "unet256_*.pt", 100),
        ("model-7b.safetensors", "model-7b.safetensors", None),
        ("model_lr0.01.pt", "model_lr0.01.pt", None),
        ("lr1e-3_epoch3.pt", "lr1e-3_epoch*.pt", 3),
        ("epoch3_lr0.001.pt", "epoch*_lr*.pt", 3),
        ("model_v2.pt", "model_v2.pt", None),
        ("last-v1.ckpt", "last-v*.ckpt", None),
        ("epoch=2-step=30-val_loss=0.25.ckpt", "epoch=*-step=*-val_loss=*.ckpt", 30),
        ("model_acc_91.pt", "model_acc_*.pt", None),
        ("run_2026-01-31_09-30-00", "run_*-*-*_*-*-*", None),
        ("ckpt_100_rank1.pt", "ckpt_*_rank*.pt", 100),
        ("ckpt_100_job_4711.pt", "ckpt_*_job_*.pt", 100),
        ("ckpt_0123456789abcdef0123.pt", "ckpt_*.pt", None),
        ("G_1000.pth", "G_*.pth", 1000),
        ("opt002000.pt", "opt*.pt", None),
        ("sac_1000_steps.zip", "sac_*_steps.zip", 1000),
        ("ppo_2M_steps.zip", "ppo_*M_steps.zip", 2),
        ("slot-1", "slot-*", None),
    ],
)
def test_only_a_number_that_counts_progress_makes_a_series_or_a_step(name: str, series: str, step: int | None) -> None:
    assert (series_of(f"trial_1/{name}"), guessed_step(name)) == (f"trial_1/{series}", step)


def test_retired_names_keep_their_numbers() -> None:
    assert [serial_number(name) for name in ("slot-1", "model_100_fold_2.pt", "fold2.pt")] == [1, 2, None]


def test_a_stored_series_is_refined_once() -> None:
    assert series_now("cv/best_fold1.pt", "cv/best_fold*.pt") == "cv/best_fold1.pt"
    assert series_now("ema_fold1_5.pt", "model_fold1_*.pt") == "model_fold1_*.pt"
    assert series_now("ema_5.pt", "model_*.pt") == "model_*.pt"


def test_an_epoch_is_only_what_the_name_calls_one() -> None:
    assert [epoch_in(name) for name in ("epoch=2-step=30.ckpt", "ep0-ba9-rank0.pt", "model_3.pt")] == [2, 0, None]


def test_two_folds_at_one_epoch_each_keep_their_own_files(tmp_path: Path) -> None:
    bench = Bench(tmp_path)
    names = ("meta_fold{}_epoch3.json", "model_fold{}_epoch3.pt", "optim_fold{}_epoch3.pt")
    for fold in (0, 1):
        for name in names:
            bench.put(name.format(fold), "{}")
    assert {save.series: (save.state, save.files) for save in bench.detect(2 * SETTLE).saves} == {
        f"model_fold{fold}_epoch*.pt": ("finished", tuple(name.format(fold) for name in names)) for fold in (0, 1)
    }
