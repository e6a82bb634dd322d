"""Distributed checkpoints in `step-N/`. Options: `async`, `two-ranks`. It trusts the highest N, marker or not."""

import shutil

import torch
import torch.distributed.checkpoint as dcp
import toy
import toy_torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

run_dir, options = toy.arguments()


def train() -> None:
    model, optimizer = toy_torch.model_and_optimizer()
    if "two-ranks" in options:
        model = torch.nn.parallel.DistributedDataParallel(model)
    rng = f"rng{toy_torch.rank()}"

    def state(step: int) -> dict[str, object]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, rng: torch.get_rng_state(), "step": step}

    start = 0
    if found := toy.numbered(run_dir, "step-*"):
        saved = state(0)
        dcp.load(saved, checkpoint_id=found[-1])
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        torch.set_rng_state(saved[rng])
        start = saved["step"]

    saving = None
    for step in range(start + 1, toy.STEPS + 1):
        toy_torch.train_step(model, optimizer, step)
        if step % toy.SAVE_EVERY:
            continue
        if saving:
            saving.result()
        if toy_torch.rank() == 0:
            for old in toy.numbered(run_dir, "step-*")[: -toy.KEEP]:
                shutil.rmtree(old)
        if "async" in options:
            saving = dcp.async_save(state(step), checkpoint_id=run_dir / f"step-{step}")
        else:
            dcp.save(state(step), checkpoint_id=run_dir / f"step-{step}")
    if saving:
        saving.result()
    if toy_torch.rank() == 0:
        toy.report(start, toy_torch.digest(model))


toy_torch.on_ranks(2 if "two-ranks" in options else 1, train)
