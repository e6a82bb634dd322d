"""Runs another trainer script, changed from the outside: `variant.py RUN_DIR SCRIPT [OPTION...]`.

- `diverge`: from step 8 on, every activation overflows, and the trainer does the rest.
- `bad-rank`: just before the last save, rank 1's own copy of the weights and of their moments becomes NaN.
- `bf16`, `fp16`: the trainer's mixed precision. The scaler's scale is so high that its first steps overflow.
"""

import functools
import runpy
import sys
from pathlib import Path

import freezing
import torch
import toy
import toy_torch
from torch.optim.optimizer import register_optimizer_step_post_hook

script, options = Path(freezing.__file__).parent / sys.argv.pop(2), sys.argv[2:]
step = 0


def before_step(number, real=freezing.before_step):
    global step
    step = number
    real(number)


def overflow(module, inputs, output):
    return output * 1e38 * 1e38 if step >= 8 and isinstance(module, torch.nn.Linear) else None


def spoil(optimizer, *_):
    if step == toy.STEPS and toy_torch.rank() == 1:
        for parameter, moments in optimizer.state.items():
            for tensor in (parameter.data, moments["exp_avg"]):
                tensor.fill_(float("nan"))


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=2.0**22)


freezing.before_step = before_step
if "diverge" in options:
    torch.nn.modules.module.register_module_forward_hook(overflow)
if "bad-rank" in options:
    register_optimizer_step_post_hook(spoil)

if "hf_trainer" in script.name:
    import transformers

    arguments = {"logging_steps": 1, "bf16": "bf16" in options}
    transformers.TrainingArguments = functools.partial(transformers.TrainingArguments, **arguments)
    if "fp16" in options:  # Accelerate turns it on only for a GPU, though all of it works on a CPU.

        def train(trainer, real=transformers.Trainer.train, **given):
            accelerator = trainer.accelerator
            accelerator.state._mixed_precision, accelerator.native_amp, accelerator.scaler = "fp16", True, scaler()
            return real(trainer, **given)

        transformers.Trainer.train = train
elif "lightning" in script.name and {"bf16", "fp16"} & {*options}:
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    plugin = MixedPrecision("16-mixed", "cpu", scaler()) if "fp16" in options else MixedPrecision("bf16-mixed", "cpu")
    lightning.Trainer = functools.partial(lightning.Trainer, plugins=[plugin])

runpy.run_path(str(script), run_name="__main__")
