"""The examples of the page on loading, with the real libraries."""

import importlib
import re

import pytest

from tests.api.rig import Rig
from tests.manage.runs import address
from tests.support.servers import REPO
from tests.trainers.installed import require

PAGE = (REPO / "docs/loading.md").read_text()


def library(name):
    require(name.partition(".")[0])
    return importlib.import_module(name)


def example(word, rig, **names):
    (code,) = (block for block in re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL) if word in block)
    exec(code, names := names | {"RUN": address(rig.bucket.url), "DEST": rig.bucket.url})
    return names


def test_torch_load(rig, filesystem):
    torch = library("torch")
    torch.save({"weight": (weight := torch.rand(3 << 20))}, rig.run / "step_1.pt")
    rig.sync()
    assert example("torch.load", rig)["state"]["weight"].equal(weight)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint(rig, filesystem):
    torch, dcp = library("torch"), library("torch.distributed.checkpoint")
    for step in (500, 600):
        dcp.save({"weight": torch.full((100,), float(step))}, checkpoint_id=rig.run / f"step-{step}")
    rig.sync()
    assert example("FsspecReader", rig, state={"weight": torch.zeros(100)})["state"]["weight"].tolist() == [500] * 100


def test_lightning(rig, filesystem):
    torch, lightning = library("torch"), library("lightning")

    class MyModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

    trainer, saved = lightning.Trainer(logger=False, accelerator="cpu", default_root_dir=rig.scratch), MyModule()
    trainer.strategy.connect(saved)
    trainer.save_checkpoint(rig.run / "last.ckpt")
    rig.sync()
    rig.dest.tag("paper")
    assert example("load_from_checkpoint", rig, MyModule=MyModule)["model"].layer.weight.equal(saved.layer.weight)


@pytest.mark.slow
def test_from_pretrained_on_the_trainers_final_model(rig, cli, monkeypatch):
    torch, transformers = library("torch"), library("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8)
    saved, tokens = transformers.GPT2LMHeadModel(config), torch.arange(4)
    arguments = transformers.TrainingArguments(str(rig.run), max_steps=2, save_steps=1, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(saved, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 16)
    trainer.train()
    trainer.save_model()
    rig.sync()
    monkeypatch.chdir(rig.scratch)
    loaded = example("from_pretrained", rig)
    assert loaded["model"].lm_head.weight.equal(saved.lm_head.weight)
    assert loaded["final"].download("model").name == "model.safetensors"
    folder = cli.run("restore", rig.bucket.url, rig.scratch / "copy", "--checkpoint", "model.safetensors", "--folder")
    for place in (
        folder.stdout.strip(),
        rig.dest.get(name="checkpoint-2").download_folder("weights", ["*.json", "*.safetensors"]),
    ):
        assert transformers.AutoModelForCausalLM.from_pretrained(place).lm_head.weight.equal(saved.lm_head.weight)


@pytest.mark.slow
def test_tensorboard_reads_the_bucket(s3_bucket, tmp_path, threads_for_workers, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT", s3_bucket.endpoint)
    rig = Rig(s3_bucket, tmp_path)
    reading = library("tensorboard.backend.event_processing.event_multiplexer")
    with library("torch.utils.tensorboard").SummaryWriter(str(rig.run / "logs/train")) as writer:
        writer.add_scalar("loss", 0.5, 7)
    rig.sync()
    rig.dest.restore(tmp_path / "copy", only="*tfevents*")
    for logdir in (f"{s3_bucket.url}/logs", str(tmp_path / "copy/logs")):
        events = reading.EventMultiplexer().AddRunsFromDirectory(logdir).Reload()
        assert [(each.step, each.value) for each in events.Scalars("train", "loss")] == [(7, 0.5)]
