"""Twenty trainers that ckptsync was designed against. Each names the source that its order of writes was read in."""

from tests.invented.operations import Append, Delete, Link, MakeDir, Pause, Rename, Write
from tests.layouts.script import (
    WEIGHTS,
    Crash,
    Hardlink,
    Layout,
    by_rename,
    dcp_save,
    dump,
    save_file,
    text,
    torch_save,
)
from tests.support.files import hdf5, torch_zip

LONGER_THAN_SETTLE = Pause(15)


def number_in(tree, tracker):
    if not (digits := tree.text(tracker)).isdigit():
        raise Crash(f"{tracker} holds no number")
    return int(digits)


def verl(n):
    """0.9.1, `ray_trainer.py` and `fsdp_checkpoint_manager.py`. Its rotation removes the roles, and leaves data.pt."""
    for role in ("actor", "critic"):
        folder = f"global_step_{100 * n}/{role}"
        yield Delete(f"global_step_{100 * (n - 2)}/{role}")
        yield MakeDir(folder)
        for kind in ("model", "optim", "extra_state"):
            for rank in range(2):
                yield torch_save(f"{folder}/{kind}_world_size_2_rank_{rank}.pt", n, key=role)
        yield dump(f"{folder}/huggingface/config.json", model_type="qwen2")
        yield dump(f"{folder}/huggingface/tokenizer.json", version="1.0")
        yield dump(f"{folder}/fsdp_config.json", FSDP_version=1, world_size=2)
    yield torch_save(f"global_step_{100 * n}/data.pt", n, key="_snapshot", size=40)
    yield text("latest_checkpointed_iteration.txt", 100 * n)


def verl_loads(tree):
    if not tree.has(tracker := "latest_checkpointed_iteration.txt"):
        return []
    folder = f"global_step_{number_in(tree, tracker)}"
    return tree.under(folder) if tree.has(folder) else []


def lightning(n):
    """2.6, with `save_last=True, save_top_k=-1`, across mounts: each file is copied onto its final name."""
    data = torch_zip(n, WEIGHTS, step=100 * n)
    yield Append("lightning_logs/version_0/metrics.csv", b"%d,0.5\n" % (100 * n))
    yield Write(f"checkpoints/epoch={n - 1}-step={100 * n}.ckpt", data)
    yield Write("checkpoints/last.ckpt", data)


def guided_diffusion(n):
    """`train_util.py`."""
    for stem in ("model", "ema_0.999_", "ema_0.9999_"):
        yield torch_save(f"{stem}{100 * n:06d}.pt", n)
    yield torch_save(f"opt{100 * n:06d}.pt", n, key="exp_avg")


def guided_diffusion_loads(tree):
    """It is given the highest model, and goes on without a word if the rest is missing."""
    if (model := tree.highest("model*.pt")) is None:
        return []
    return [model, *tree.if_there(*(model.replace("model", stem) for stem in ("ema_0.999_", "ema_0.9999_", "opt")))]


def accelerate_state(folder, n):
    for name in ("optimizer.bin", "scheduler.bin", "random_states_0.pkl"):
        yield torch_save(f"{folder}/{name}", n, key="state")


def kohya(n):
    """sd-scripts, `train_network.py`, with `--save_state --save_last_n_steps 100`."""
    stem, old = f"x-step{100 * n:08d}", f"x-step{100 * (n - 2):08d}"
    yield from save_file(f"{stem}.safetensors", n)
    yield dump(f"{stem}-state/train_state.json", current_epoch=1, current_step=100 * n)
    yield from save_file(f"{stem}-state/model.safetensors", n)
    yield from accelerate_state(f"{stem}-state", n)
    yield Delete(f"{old}-state")
    yield Delete(f"{old}.safetensors")


def diffusers(n):
    """`train_text_to_image.py`, with `--use_ema --checkpoints_total_limit 2`. It deletes before it saves."""
    folder = f"checkpoint-{100 * n}"
    yield Delete(f"checkpoint-{100 * (n - 2)}")
    yield MakeDir(folder)
    for part in ("unet_ema", "unet"):
        yield dump(f"{folder}/{part}/config.json", _class_name="UNet2DConditionModel")
        yield from save_file(f"{folder}/{part}/diffusion_pytorch_model.safetensors", n)
    yield from accelerate_state(folder, n)


def nanotron(n):
    """0.4, `trainer.py` and `serialize/`. The model's config comes after the tracker."""
    folder = str(100 * n)
    yield text(f"{folder}/config.yaml", f"general:\n  step: {100 * n}\n")
    for block in ("decoder/0/pp_block/attn/o_proj", "lm_head/pp_block"):
        name = "model_weight_pp-rank-0-of-1_tp-rank-0-of-1.safetensors"
        yield from save_file(f"{folder}/model/model/{block}/{name}", n)
    yield dump(f"{folder}/optimizer/optimizer_config.json", type="OptimizerFromGradientAccumulator")
    yield torch_save(f"{folder}/optimizer/optimizer_pp-0-of-1_tp-0-of-1_exp-0-of-1.pt", n, key="state")
    yield torch_save(f"{folder}/lr_scheduler/lr_scheduler.pt", n, key="last_lr", size=40)
    yield dump(f"{folder}/checkpoint_metadata.json", version="1.2", metas={"last_train_step": 100 * n})
    yield torch_save(f"{folder}/random/tp-0-of-1_dp-0-of-1_pp-0-of-1.pt", n, key="rng", size=40)
    yield text("latest.txt", 100 * n)
    yield dump(f"{folder}/model_config.json", hidden_size=16)


def nanotron_loads(tree):
    files = tree.under(str(number_in(tree, "latest.txt"))) if tree.has("latest.txt") else []
    return [path for path in files if not path.endswith("model_config.json")]


def torchtune(n):
    """0.6.1, `FullModelHFCheckpointer`. The optimizer lies outside the epoch's folder, and is overwritten."""
    folder = f"epoch_{n - 1}"
    for shard in (1, 2):
        yield from save_file(f"{folder}/model-0000{shard}-of-00002.safetensors", n)
    shards = {f"layer{shard}": f"model-0000{shard}-of-00002.safetensors" for shard in (1, 2)}
    yield dump(f"{folder}/model.safetensors.index.json", metadata={"total_size": 1200}, weight_map=shards)
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        yield dump(f"{folder}/{name}", model_type="llama")
    yield torch_save("recipe_state/recipe_state.pt", n, key="optimizer")


def torchtune_loads(tree):
    folder = tree.highest("epoch_*")
    return [*tree.under(folder), "recipe_state/recipe_state.pt"] if folder else []


def hf_with_fsdp(n):
    """transformers 5.27, with a sharded state dict: there is no `training_args.bin`."""
    folder = f"checkpoint-{100 * n}"
    yield from dcp_save(f"{folder}/pytorch_model_fsdp_0", n)
    yield from dcp_save(f"{folder}/optimizer_0", n)
    for name in ("scheduler.pt", "rng_state_0.pth", "rng_state_1.pth"):
        yield torch_save(f"{folder}/{name}", n, key="state", size=40)
    yield dump(f"{folder}/trainer_state.json", global_step=100 * n, log_history=[], best_model_checkpoint=None)
    yield Delete(f"checkpoint-{100 * (n - 2)}")


def olmo_core(n, *, in_background=False):
    """3.0.0, `train/checkpoint.py`. In the background, the folder has its final name before it has the weights."""
    folder = f"step{100 * n}"
    yield MakeDir(f"{folder}-tmp")
    for rank in range(2):
        yield torch_save(f"{folder}-tmp/train/rank{rank}.pt", n, key="rng", step=100 * n, size=40)
    if not in_background:
        yield from dcp_save(f"{folder}-tmp/model_and_optim", n)
    yield Rename(f"{folder}-tmp", folder)
    if in_background:
        yield LONGER_THAN_SETTLE
        yield from dcp_save(f"{folder}/model_and_optim", n)
    yield from by_rename(dump(f"{folder}/.metadata.json", version="3.0.0"), f"{folder}/tmpk3x_{n}a")
    yield from by_rename(dump(f"{folder}/config.json", model={"d_model": 16}), f"{folder}/tmpq8z_{n}b")


def olmo_core_loads(tree):
    def is_checkpoint(folder):
        needed = ("train/rank0.pt", "model_and_optim/.metadata", ".metadata.json")
        return folder[4:].isdigit() and all(tree.has(f"{folder}/{name}") for name in needed)

    folder = tree.highest("step*", is_checkpoint)
    return [*tree.under(f"{folder}/train"), *tree.under(f"{folder}/model_and_optim")] if folder else []


def espnet_bests(n):
    """The validation accuracy makes epochs 1, 3 and 6 the best three."""
    accuracy = {1: 0.7, 3: 0.8, 6: 0.9}
    return sorted(range(1, n + 1), key=lambda epoch: (-accuracy.get(epoch, 0), epoch))[:3]


def espnet_state(n):
    return torch_save("checkpoint.pth", n, key="optimizers", size=3 * WEIGHTS)


def espnet(n):
    """202611, `espnet2/train/trainer.py`, with `keep_nbest_models: 3`."""
    yield espnet_state(n)
    yield torch_save(f"{n}epoch.pth", n)
    yield Link("latest.pth", f"{n}epoch.pth")
    if espnet_bests(n)[0] == n:
        yield Link("valid.acc.best.pth", f"{n}epoch.pth")
    yield from (Delete(f"{epoch}epoch.pth") for epoch in range(1, n) if epoch not in espnet_bests(n))


def espnet_loads(tree):
    """It averages the best epochs at the end, and fails then if one is gone."""
    if not tree.has("checkpoint.pth"):
        return []
    n = next((n for n in range(1, 20) if espnet_state(n).data == tree.read("checkpoint.pth")), 0)
    return ["checkpoint.pth", *(f"{epoch}epoch.pth" for epoch in espnet_bests(n))]


def hydra_folder(launch):
    return f"2026-03-02/{9 + launch:02d}-15-30"


def hydra(n, launch):
    """1.3, `core/utils.py`, around a script that saves into the folder of its launch."""
    folder = hydra_folder(launch)
    yield Append(f"{folder}/train.log", b"step %d\n" % (100 * n))
    yield torch_save(f"{folder}/checkpoint.pt", n, step=100 * n)


def hydra_starts(launch):
    for name in ("config", "hydra", "overrides"):
        yield text(f"{hydra_folder(launch)}/.hydra/{name}.yaml", "lr: 0.1\n")


def megatron(n):
    """`training/checkpointing.py`, in the `torch_dist` format."""
    folder = f"iter_{100 * n:07d}"
    yield torch_save(f"{folder}/common.pt", n, key="args", step=100 * n, size=40)
    yield from dcp_save(folder, n)
    yield dump(f"{folder}/metadata.json", sharded_backend="torch_dist")
    yield text("latest_checkpointed_iteration.txt", 100 * n)


def megatron_loads(tree):
    tracker = "latest_checkpointed_iteration.txt"
    return tree.under(f"iter_{number_in(tree, tracker):07d}") if tree.has(tracker) else []


def deepspeed(n):
    """0.16.9, which writes `latest` in place before its other ranks are done."""
    folder = f"global_step{100 * n}"
    yield torch_save(f"{folder}/mp_rank_00_model_states.pt", n, step=100 * n)
    yield torch_save(f"{folder}/zero_pp_rank_0_mp_rank_00_optim_states.pt", n, key="optimizer_state_dict")
    yield text("zero_to_fp32.py", "#!/usr/bin/env python\n")
    yield text("latest", folder)
    yield torch_save(f"{folder}/zero_pp_rank_1_mp_rank_00_optim_states.pt", n, key="optimizer_state_dict")


def composer(n):
    """0.32.1, on two ranks, keeping two."""
    for rank in range(2):
        yield torch_save(f"ep0-ba{100 * n}-rank{rank}.pt", n)
    for rank in range(2):
        yield Link(f"latest-rank{rank}.pt", f"ep0-ba{100 * n}-rank{rank}.pt")
    yield from (Delete(f"ep0-ba{100 * (n - 2)}-rank{rank}.pt") for rank in range(2))


def nemo(n):
    """3.0.0, `NeMoModelCheckpoint`, keeping the best two. A flag stands beside each save and each deletion."""

    def flagged(k, last, operation):
        stem = f"checkpoints/asr--val_wer={1 / (k + 1):.4f}-epoch={k - 1}{last}"
        yield text(f"{stem}-unfinished", "")
        yield operation(f"{stem}.ckpt")
        yield Delete(f"{stem}-unfinished")

    for last, kept in (("", 2), ("-last", 1)):
        yield from flagged(n, last, lambda path: Write(path, torch_zip(n, WEIGHTS, step=100 * n)))
        if n > kept:
            yield from flagged(n - kept, last, Delete)


def nemo_loads(tree):
    found = [path for path in tree.glob("checkpoints/*last.ckpt") if not tree.has(f"{path[:-5]}-unfinished")]
    if len(found) > 1:
        raise Crash(f"several last checkpoints: {found}")
    return found


def torchtitan(n):
    """0.4.0, with `keep_latest_k=2`. It trims before it saves."""
    yield Delete(f"checkpoint/step-{100 * (n - 2)}")
    yield from dcp_save(f"checkpoint/step-{100 * n}", n)


def timm(n):
    """1.0.32, `CheckpointSaver`, with a history of two. Only odd epochs are the best so far."""
    yield torch_save("tmp.pth.tar", n, key="state_dict")
    yield Delete("last.pth.tar")
    yield Rename("tmp.pth.tar", "last.pth.tar")
    yield Delete(f"checkpoint-{n - 3}.pth.tar")
    yield Hardlink(f"checkpoint-{n - 1}.pth.tar", "last.pth.tar")
    if n % 2:
        yield Delete("model_best.pth.tar")
        yield Hardlink("model_best.pth.tar", "last.pth.tar")


def fairseq(n):
    """`checkpoint_utils.py`. The first name is renamed into place, and the others are copied over."""
    data = torch_zip(n, WEIGHTS, key="model")
    yield from by_rename(Write(f"checkpoint_1_{100 * n}.pt", data))
    if n % 2:
        yield Write("checkpoint_best.pt", data)
    yield Write("checkpoint_last.pt", data)
    yield Delete(f"checkpoint_1_{100 * (n - 2)}.pt")


def ultralytics(n):
    """8.4, `engine/trainer.py`."""
    data = torch_zip(n, WEIGHTS, key="ema")
    yield Append("train/results.csv", b"%d,0.5\n" % n)
    yield Write("train/weights/last.pt", data)
    if n % 2:
        yield Write("train/weights/best.pt", data)


def keras_backup(n):
    """3.16, `BackupAndRestore`."""
    yield Write("backup/latest.weights.h5", hdf5(n, WEIGHTS))
    yield dump("backup/training_metadata.json", epoch=n, batch=0)


def keras_loads(tree):
    return tree.under("backup") if tree.has("backup/latest.weights.h5") else []


def the_highest(pattern):
    return lambda tree: tree.under(tree.highest(pattern))


def the_file(path):
    return lambda tree: tree.if_there(path)


def the_file_it_is_told(tree):
    return [tree.resume_from] if tree.resume_from else []


KNOWN = {
    "verl": Layout(verl, verl_loads),
    "Lightning": Layout(lightning, the_file("checkpoints/last.ckpt")),
    "guided-diffusion": Layout(guided_diffusion, guided_diffusion_loads),
    "kohya": Layout(kohya, lambda tree: tree.under(tree.resume_from), told=lambda n: f"x-step{100 * n:08d}-state"),
    "diffusers": Layout(diffusers, the_highest("checkpoint*")),
    "nanotron": Layout(nanotron, nanotron_loads),
    "torchtune": Layout(torchtune, torchtune_loads, step=lambda n: n - 1),
    "HF-with-FSDP": Layout(hf_with_fsdp, the_highest("checkpoint-*")),
    "OLMo-core": Layout(olmo_core, olmo_core_loads),
    "OLMo-core-async": Layout(lambda n: olmo_core(n, in_background=True), olmo_core_loads),
    "ESPnet": Layout(espnet, espnet_loads, step=lambda n: n),
    "Hydra": Layout(
        hydra,
        the_file_it_is_told,
        told=lambda n, launch: f"{hydra_folder(launch)}/checkpoint.pt",
        starts=hydra_starts,
    ),
    "Megatron-LM": Layout(megatron, megatron_loads),
    "DeepSpeed": Layout(deepspeed, lambda tree: tree.under(tree.text("latest")) if tree.has("latest") else []),
    "Composer": Layout(composer, lambda tree: tree.if_there("latest-rank0.pt", "latest-rank1.pt")),
    "NeMo": Layout(nemo, nemo_loads),
    "torchtitan": Layout(
        torchtitan, lambda tree: tree.under(tree.highest("checkpoint/step-*", lambda d: tree.has(f"{d}/.metadata")))
    ),
    "timm": Layout(timm, the_file_it_is_told, step=lambda n: n - 1, told=lambda n: "last.pth.tar"),
    "fairseq": Layout(fairseq, the_file("checkpoint_last.pt")),
    "Ultralytics": Layout(ultralytics, the_file("train/weights/last.pt"), step=None),
    "Keras": Layout(keras_backup, keras_loads, step=lambda n: n),
}
