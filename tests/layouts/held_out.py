"""Ten trainers that were looked up, and written down here, only once the design of restore points was fixed."""

import pickle

from tests.invented.operations import Append, Delete, Link, MakeDir, Rename, Write
from tests.layouts.known import the_file_it_is_told
from tests.layouts.script import WEIGHTS, Layout, by_rename, noise, numbers, text, torch_save
from tests.simulation.disk import RUN
from tests.support.files import torch_zip


def mmengine(n):
    """0.10.7, `CheckpointHook`, with `max_keep_ckpts=2` and `save_best`. It deletes before it saves."""
    yield Append("20260302_091530/vis_data/scalars.json", b'{"loss": 0.5, "epoch": %d}\n' % n)
    yield Delete(f"epoch_{n - 2}.pth")
    yield torch_save(f"epoch_{n}.pth", n, key="optimizer", size=3 * WEIGHTS)
    yield text("last_checkpoint", f"{RUN}/epoch_{n}.pth")
    if n % 2:
        yield Delete(f"best_accuracy_top1_epoch_{n - 2}.pth")
        yield torch_save(f"best_accuracy_top1_epoch_{n}.pth", n)


def what_last_checkpoint_names(tree):
    return [tree.text("last_checkpoint").removeprefix(f"{RUN}/")] if tree.has("last_checkpoint") else []


def detectron2(n):
    """fvcore's `PeriodicCheckpointer`."""
    yield Append("metrics.json", b'{"iteration": %d, "total_loss": 0.5}\n' % (100 * n - 1))
    yield torch_save(f"model_{100 * n - 1:07d}.pth", n, step=100 * n - 1)
    yield text("last_checkpoint", f"model_{100 * n - 1:07d}.pth")


def speechbrain_folder(n):
    return f"save/CKPT+2026-03-02+09-{10 + n}-30+00"


def speechbrain(n):
    """1.1.2, `save_and_keep_only`, which keeps the newest and the best. The file that marks a save comes first."""
    folder = speechbrain_folder(n)
    yield Append("train_log.txt", b"epoch: %d\n" % n)
    yield text(f"{folder}/CKPT.yaml", f"# yamllint disable\nWER: {20 - n % 2 * n}.5\nunixtime: {1772442000 + 60 * n}\n")
    yield torch_save(f"{folder}/model.ckpt", n)
    yield text(f"{folder}/counter.ckpt", n)
    yield text(f"{folder}/brain.ckpt", f"avg_train_loss: 0.0\noptimizer_step: {100 * n}\nstep: 0\n")
    yield text(f"{folder}/dataloader-TRAIN.ckpt", 100)
    yield torch_save(f"{folder}/optimizer.ckpt", n, key="state", size=2 * WEIGHTS)
    if n % 2 and n > 1:
        yield from (Delete(speechbrain_folder(old)) for old in (n - 2, n - 1))


def speechbrain_loads(tree):
    return tree.under(tree.highest("save/CKPT*", lambda folder: tree.has(f"{folder}/CKPT.yaml")))


def basicsr(n):
    """`srgan_model.py`. The weights and the optimizers lie in two folders."""
    yield from (torch_save(f"models/net_{net}_{100 * n}.pth", n, key="params") for net in "gd")
    yield torch_save(f"training_states/{100 * n}.state", n, key="optimizers", step=100 * n, size=3 * WEIGHTS)


def basicsr_loads(tree):
    state = tree.highest("training_states/*.state")
    return [state, *(f"models/net_{net}_{numbers(state)[0]}.pth" for net in "gd")] if state else []


def vits(n):
    """`train.py`. What each file calls its iteration is the epoch."""
    yield from (torch_save(f"{net}_{100 * n}.pth", n, key="optimizer", step=n) for net in "GD")


def pix2pixhd(n):
    """`train.py`, with `--save_epoch_freq 1`."""
    for label in ("latest", n):
        yield from (Write(f"{label}_net_{net}.pth", torch_zip((net, n), WEIGHTS)) for net in "GD")
    yield text("iter.txt", f"{n + 1}\n0\n")


def pix2pixhd_loads(tree):
    return tree.if_there("latest_net_G.pth", "latest_net_D.pth", "iter.txt")


def sockeye(n):
    """3.1.34, `training.py`. The state is swapped in by two renames, and links to weights that are written after."""
    yield Append("metrics", b"%d\tperplexity-val=9.5\n" % n)
    yield MakeDir("tmp.training_state")
    yield Link("tmp.training_state/params", f"../params.{n:05d}")
    yield torch_save("tmp.training_state/optimizer_last.pkl", n, key="state", size=2 * WEIGHTS)
    yield torch_save("tmp.training_state/lr_scheduler_last.pkl", n, key="base_lr", size=40)
    for name in ("bucket", "rng", "training"):
        yield Write(f"tmp.training_state/{name}.pkl", pickle.dumps({"updates": 100 * n, name: noise(200, name, n)}))
    if n > 1:
        yield Rename("training_state", "delete.training_state")
    yield Rename("tmp.training_state", "training_state")
    yield Delete("delete.training_state")
    yield torch_save(f"params.{n:05d}", n)
    if n % 2:
        yield Link("params.best", f"params.{n:05d}")
        yield torch_save("optimizer_best.pkl", n, key="state", size=2 * WEIGHTS)
        yield torch_save("lr_scheduler_best.pkl", n, key="base_lr", size=40)


def coqui(n):
    """coqui-tts-trainer 0.4.0, `io.py`, keeping two. An odd save is a best model, and an even one a checkpoint."""
    data = torch_zip(n, WEIGHTS, step=100 * n, key="optimizer")
    if n % 2:
        yield Write(f"best_model_{100 * n}.pth", data)
        yield Delete(f"best_model_{100 * (n - 2)}.pth")
        yield Delete("best_model.pth")
        yield Write("best_model.pth", data)
    else:
        yield Write(f"checkpoint_{100 * n}.pth", data)
        yield Delete(f"checkpoint_{100 * (n - 4)}.pth")


def coqui_loads(tree):
    return list(filter(None, [tree.highest("*_[0-9]*.pth")]))


def open_clip(n):
    """4.3.0, `main.py`, with `--save-most-recent --delete-previous-checkpoint`."""
    data = torch_zip(n, WEIGHTS, key="optimizer")
    yield Append("checkpoints/results.jsonl", b'{"epoch": %d}\n' % n)
    yield Write(f"checkpoints/epoch_{n}.pt", data)
    yield Delete(f"checkpoints/epoch_{n - 1}.pt")
    yield from by_rename(Write("checkpoints/epoch_latest.pt", data), "checkpoints/tmp.pt")


def opennmt(n):
    """OpenNMT-py 3.5.1, `model_saver.py`, with `keep_checkpoint: 2`."""
    yield torch_save(f"model_step_{100 * n}.pt", n, key="optim", size=2 * WEIGHTS)
    yield Delete(f"model_step_{100 * (n - 2)}.pt")


HELD_OUT = {
    "MMEngine": Layout(mmengine, what_last_checkpoint_names, step=lambda n: n),
    "Detectron2": Layout(detectron2, what_last_checkpoint_names, step=lambda n: 100 * n - 1),
    "SpeechBrain": Layout(speechbrain, speechbrain_loads, step=None),
    "BasicSR": Layout(basicsr, basicsr_loads),
    "VITS": Layout(vits, lambda tree: list(filter(None, map(tree.highest, ("G_*.pth", "D_*.pth")))), step=None),
    "pix2pixHD": Layout(pix2pixhd, pix2pixhd_loads, step=lambda n: n),
    "Sockeye": Layout(sockeye, lambda tree: tree.under("training_state" if tree.has("training_state") else None), None),
    "Coqui": Layout(coqui, coqui_loads),
    "OpenCLIP": Layout(open_clip, lambda tree: tree.if_there("checkpoints/epoch_latest.pt"), step=lambda n: n),
    "OpenNMT-py": Layout(opennmt, the_file_it_is_told, told=lambda n: f"model_step_{100 * n}.pt"),
}
