"""Two torch.distributed ranks, each with a directory of its own. Option: `node-0-saves`."""

import torch
import torch.distributed.checkpoint as dcp
import toy
import toy_torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

disks, options = toy.arguments()
alone = "node-0-saves" in options


def train() -> None:
    run_dir = disks / f"node{toy_torch.rank()}/run"
    run_dir.mkdir(parents=True, exist_ok=True)
    model, optimizer = toy_torch.model_and_optimizer(dropout=0 if alone else 0.1)
    model = torch.nn.parallel.DistributedDataParallel(model)
    rng = "rng" if alone else f"rng{toy_torch.rank()}"

    def state(step: int) -> dict[str, object]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, rng: torch.get_rng_state(), "step": step}

    saved = state(0)
    if found := toy.numbered(run_dir, "step-*"):
        if alone:
            saved = torch.load(found[-1])
        else:
            dcp.load(saved, checkpoint_id=found[-1])
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        torch.set_rng_state(saved[rng])

    for step in range(saved["step"] + 1, toy.STEPS + 1):
        toy_torch.train_step(model, optimizer, step)
        if step % toy.SAVE_EVERY == 0 and not alone:
            dcp.save(state(step), checkpoint_id=run_dir / f"step-{step}")
        elif step % toy.SAVE_EVERY == 0 and toy_torch.rank() == 0:
            torch.save(state(step), run_dir / f"step-{step}.pt")
    if toy_torch.rank() == 0:
        toy.report(saved["step"], toy_torch.digest(model))


toy_torch.on_ranks(2, train)
