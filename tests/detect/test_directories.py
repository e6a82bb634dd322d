"""Run directories as people have them: what is a checkpoint, what is an export, and what is neither."""

import pickle
import re
from pathlib import Path

import pytest

from tests.detect.bench import SETTLE, Bench
from tests.support import files

pytestmark = pytest.mark.quick

STATE = "training_args.bin,optimizer.pt,scheduler.pt,rng_state.pth,trainer_state.json"
MODEL = "config.json,model.safetensors"
ADAPTER = "README.md,adapter_config.json,adapter_model.safetensors"

# Each is the files in the order of writing, then the checkpoints, then the exports. Braces expand as in a shell.
# A name that ends in `=data` is a torch.save of bare tensors, `=state` one with an optimizer, `=noise` no format.
DIRECTORIES = {
    "hugging face, with its final model": (
        f"runs/Jan31_09-30-00_host/events.out.tfevents.17.host checkpoint-{{500,1000}}/{{{MODEL},{STATE}}} "
        f"{{{MODEL},tokenizer.json,training_args.bin,all_results.json,trainer_state.json,README.md}}",
        "checkpoint-{500,1000}",
        "model.safetensors",
    ),
    "lora adapters": (
        f"checkpoint-5/{{{ADAPTER},tokenizer.model,{STATE}}} final_checkpoint/{{{ADAPTER}}} my-bert/{{{MODEL}}}",
        "checkpoint-5",
        "final_checkpoint my-bert/model.safetensors",
    ),
    "hugging face on deepspeed": (
        f"checkpoint-5/{{{MODEL},training_args.bin,global_step5/mp_rank_00_model_states.pt,latest,zero_to_fp32.py,"
        "scheduler.pt,rng_state_{0,1}.pth,trainer_state.json}",
        "checkpoint-5",
        "",
    ),
    "hugging face, weights only": (
        f"checkpoint-5/{{{MODEL},training_args.bin,trainer_state.json}}",
        "",
        "checkpoint-5",
    ),
    "hugging face sweep": (f"run-{{0,1}}/checkpoint-5/{{{MODEL},{STATE}}}", "run-{0,1}/checkpoint-5", ""),
    "diffusers": (
        "checkpoint-500/{unet/{config.json,diffusion_pytorch_model.safetensors},optimizer.bin,random_states_0.pkl} "
        "vae/{config.json,diffusion_pytorch_model.safetensors} pytorch_lora_weights.safetensors",
        "checkpoint-500",
        "vae/diffusion_pytorch_model.safetensors pytorch_lora_weights.safetensors",
    ),
    "a final model with a plain name": ("epoch_{1,2}.pt model.pt mnist.onnx", "epoch_{1,2}.pt", "model.pt mnist.onnx"),
    "a plain name with an optimizer inside": ("epoch_1.pt model.pt=state", "epoch_1.pt model.pt", ""),
    "a plain name beside the best": ("model.pt best.pt", "model.pt", "best.pt"),
    "an optimizer beside a plain name": ("checkpoint.pt optimizer.pt resnet.pt", "checkpoint.pt", "resnet.pt"),
    "pretrained weights": ("pretrained_ckpt.pt model.pt", "model.pt", "pretrained_ckpt.pt"),
    "trackers' copies": (
        "ckpt.pt wandb/run-20260131_093000-abc/files/{model.pt,output.log} mlruns/0/abc/artifacts/model/data/model.pth",
        "ckpt.pt",
        "",
    ),
    "hydra": (
        "outputs/2026-01-31/{09-30-00,11-00-00}/{.hydra/config.yaml,last.pt} outputs/2026-01-31/12-00-00/train.log "
        "multirun/2026-02-01/09-00-00/{0,1}/{.hydra/config.yaml,train.log,checkpoint.pt}",
        "outputs/2026-01-31/{09-30-00,11-00-00}/last.pt multirun/2026-02-01/09-00-00/{0,1}/checkpoint.pt",
        "",
    ),
    "lightning's versions": (
        "lightning_logs/version_{0,1}/checkpoints/epoch=3-step=40.ckpt lightning_logs/version_{0,1,2}/hparams.yaml "
        "project/3kx9ab1z/checkpoints/{last,epoch=1-step=4}{,-v1}.ckpt",
        "lightning_logs/version_{0,1}/checkpoints/epoch=3-step=40.ckpt "
        "project/3kx9ab1z/checkpoints/{last,epoch=1-step=4}{,-v1}.ckpt",
        "",
    ),
    "lightning on deepspeed": (
        "checkpoints/{epoch=1-step=4,last}.ckpt/{checkpoint/mp_rank_00_model_states.pt,zero_to_fp32.py,latest}",
        "checkpoints/{epoch=1-step=4,last}.ckpt",
        "",
    ),
    "sweeps": (
        "lr_0.{1,01}/{last,best}.pt {trial_1,trial_2,seed1,seed2}/checkpoint_10.pt",
        "lr_0.{1,01}/last.pt {trial_1,trial_2,seed1,seed2}/checkpoint_10.pt",
        "lr_0.{1,01}/best.pt",
    ),
    "sweeps with no telling word": (
        "{resnet18,resnet50,h32_p0.1}/model.pt",
        "{resnet18,resnet50,h32_p0.1}/model.pt",
        "",
    ),
    "runs whose names sound like a save's": (
        f"bert_ep3/checkpoint-500/{{{MODEL},{STATE}}} epochs3/checkpoint-500/{{{MODEL},{STATE}}} "
        "{resnet_ep90,final_run}/{last.pt,best_model.pt,log.txt} gpt_step_5/{model,optim}.pt step_7/ckpt_{0,1}.pt",
        "{bert_ep3,epochs3}/checkpoint-500 {resnet_ep90,final_run}/last.pt gpt_step_5 step_7",
        "{resnet_ep90,final_run}/best_model.pt",
    ),
    "ray tune": (
        "train_ab_00000_0_lr=0.1/checkpoint_00000{0,1}/model.pt tuner.pkl searcher-state-2026-01-31_09-30-00.pkl",
        "train_ab_00000_0_lr=0.1/checkpoint_00000{0,1}",
        "",
    ),
    "a run with the name of a split": (
        "test_run/epoch_{1,2}.pt data_parallel/step_5/{model,optim}.pt output.pt=state",
        "test_run/epoch_{1,2}.pt data_parallel/step_5 output.pt",
        "",
    ),
    "samples and evaluations": (
        "samples/{100,200}/0.png samples_100.png epoch_{1,2}/a.png step_{1,2}/metrics.json {100,200}/x.jpg "
        "eval/step_{1,2}/preds.pt=data eval/{latest,000}.pth=data preds_epoch{1,2}.npy eval_step_3/x.npy "
        "point_cloud/iteration_7000/point_cloud.ply memory_snapshot/iteration_10/rank0_memory_snapshot.pickle",
        "",
        "",
    ),
    "samples at more steps than are saved": ("step_{50,100,150}/a.png step_100/model.pt", "step_100", ""),
    "embeddings and data sets": (
        "{embeddings/epoch_1,emb_1,emb_2,mean_std,X_train,attn/layer_1,graphs/1,tokenized/shard_1,cache/1}.pt=data "
        "data/MNIST/processed/training.pt=data data/{train,val}.bin=noise fineweb/fineweb_train_000001.bin=noise "
        "grads_100.pt index.faiss tokenized/train/{data-00000-of-00001.arrow,state.json}",
        "",
        "",
    ),
    "code and packages": (
        "code/{checkpoint.py,models/resnet50.py,checkpoints/.gitkeep,model_v2/main.py} slurm-123.out core.1234 "
        "venv/lib/python3.11/site-packages/{distutils-precedence.pth=noise,lpips/weights/v0.1/alex.pth}",
        "",
        "",
    ),
    "odd suffixes": (
        "a/epoch{1,2}.model b/010000.tar c/run.state=state d/checkpoint "
        "e/{g,do}_00005000=state f/net_20260131_093000_1=state",
        "a/epoch{1,2}.model b/010000.tar c/run.state d/checkpoint e/do_00005000 f/net_20260131_093000_1",
        "",
    ),
    "opaque files": (
        "{100,200}/{a.bin,b.bin}=noise step_5/w.raw ckpt/7/w.raw x/step_3.npz x/model_9.ubj y/{5,6}/w.ckpt=noise",
        "100 200 step_5 ckpt/7 x/step_3.npz x/model_9.ubj y/{5,6}",
        "",
    ),
    "numbers of all kinds": (
        "checkpoint_epoch=1_batch=200/{model,opt}.pt model-0.{4312,3999}.pt ckpt_20260131-093000.pt "
        "2026-01-31_09-30-00/{model,optim}.pt 1769851800/model.pt loss=0.31/model.pt weights.01-0.52.hdf5",
        "checkpoint_epoch=1_batch=200 model-0.{4312,3999}.pt ckpt_20260131-093000.pt 2026-01-31_09-30-00 1769851800 "
        "loss=0.31 weights.01-0.52.hdf5",
        "",
    ),
    "a directory for each rank": ("100/{0,1}/model.pt step_5/rank_{0,1}/model.pt", "100 step_5", ""),
    "runs named by their time": (
        "2026-01-31_09-30-00/model_{0,50}.pt 2026-02-01_09-30-00/{last.pt,best.pt}",
        "2026-01-31_09-30-00/model_{0,50}.pt 2026-02-01_09-30-00/last.pt",
        "2026-02-01_09-30-00/best.pt",
    ),
    "files side by side": (
        "a/{5,latest}_net_{D,G}.pth b/{model,opt,ema_0.9999_}010000.pt "
        "c/{model_10.pt,meta_10.json,optim_10_rank{0,1}.pt}",
        "a/{5,latest}_net_D.pth b/model010000.pt c/model_10.pt",
        "",
    ),
    "two validations in an epoch": ("epoch=1-loss=0.{31,42}.{ckpt,json}", "epoch=1-loss=0.{31,42}.ckpt", ""),
    "stable baselines": (
        "rl_model_1000_steps.zip best_model.zip evaluations.npz",
        "rl_model_1000_steps.zip",
        "best_model.zip",
    ),
}


def expand(patterns):
    def one(pattern):
        inner = re.search(r"\{([^{}]*)\}", pattern)
        if inner is None:
            return [pattern]
        before, after = pattern[: inner.start()], pattern[inner.end() :]
        return [path for choice in inner[1].split(",") for path in one(before + choice + after)]

    return list(dict.fromkeys(path for pattern in patterns.split() for path in one(pattern)))


def fill(bench, patterns):
    """Writes the files, each with the content that its name suggests. A `trainer_state.json` is as new as any."""
    for entry in sorted(expand(patterns), key=lambda entry: entry.endswith("trainer_state.json")):
        path, kind = re.fullmatch(r"(.*?)(?:=(data|state|noise))?", entry).groups()
        bench.put(path, content(path, kind))


def content(path, kind):
    suffix = Path(path).suffix
    if kind in ("data", "state"):
        return files.torch_zip(path, key={"data": "x", "state": "param_groups"}[kind])
    if suffix in (".txt", ".yaml", ".log", ".md", ".py", ".out"):
        return "some words\nand more\n"
    torch_names = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".state", ".model")
    if kind is None and (suffix in torch_names or path.endswith("/checkpoint")):
        return files.torch_zip(path)
    return {
        ".json": '{"global_step": 5}',
        ".safetensors": files.safetensors(path),
        ".hdf5": files.hdf5(path),
        ".zip": files.zip_of({"data": b"x" * 900}),
        ".pkl": pickle.dumps("x" * 900),
    }.get(suffix, b"\x01" * 900)


@pytest.mark.parametrize(("written", "checkpoints", "exports"), DIRECTORIES.values(), ids=DIRECTORIES)
def test_what_is_taken_for_what(written, checkpoints, exports, tmp_path):
    bench = Bench(tmp_path)
    fill(bench, written)
    detected = bench.detect(after=SETTLE)

    expected = dict.fromkeys(expand(checkpoints), "resume") | dict.fromkeys(expand(exports), "export")
    assert {save.path: save.role for save in detected.saves} == expected
    assert {save.path: save.reason for save in detected.saves if save.state != "finished"} == {}
    # Whatever the guess, every file is stored one way, and one way only.
    stored = [
        *detected.loose,
        *(p.path for p in detected.pointers),
        *(path for s in detected.saves for path in s.files),
    ]
    on_disk = [path for path, node in bench.scan().nodes.items() if node.kind != "dir"]
    assert sorted(path for path in stored if not (tmp_path / path).is_dir()) == sorted(on_disk)

    bench.commit()
    assert {save.path: save.role for save in bench.cold_detect().saves} == expected


@pytest.mark.parametrize(
    ("name", "step", "metrics"),
    [
        ("checkpoint_epoch=1_batch=200.pt", 200, {}),
        ("epoch=3-step=40-val_loss=0.25.ckpt", 40, {"val_loss": 0.25}),
        ("resnet50_epoch_7_acc0.91.pth", 7, {"acc": 0.91}),
        ("model-0.4312.pt", None, {}),
        ("ckpt_20260131-093000.pt", None, {}),
        ("ckpt_1769851800.pt", None, {}),
        ("checkpoint_1_2000.pt", 2000, {}),
    ],
)
def test_the_step_and_metrics_in_a_name(name, step, metrics, tmp_path):
    bench = Bench(tmp_path)
    bench.put(name, files.torch_zip(name))
    save = bench.save(name, after=SETTLE)
    assert (save.step, save.metrics) == (step, metrics)


def test_a_plain_name_that_is_saved_again_and_again_is_the_checkpoint(tmp_path):
    bench = Bench(tmp_path)
    fill(bench, "epoch_1.pt model.pt")
    bench.commit()
    assert bench.save("model.pt").role == "export"
    bench.put("model.pt", files.torch_zip("later"))
    assert bench.save("model.pt", after=SETTLE).role == "resume"
