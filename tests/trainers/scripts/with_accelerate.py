"""Accelerate's `save_state`, with its automatic names and rotation."""

import torch
import toy
import toy_torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration


class Progress:
    step = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


run_dir, _ = toy.arguments()
project = ProjectConfiguration(project_dir=str(run_dir), automatic_checkpoint_naming=True, total_limit=toy.KEEP)
accelerator = Accelerator(cpu=True, project_config=project)
model, optimizer = toy_torch.model_and_optimizer()
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
progress = Progress()
accelerator.register_for_checkpointing(progress)

if any(run_dir.glob("checkpoints/*")):
    accelerator.load_state()
start = progress.step
project.iteration = start // toy.SAVE_EVERY

for step in range(start + 1, toy.STEPS + 1):
    toy_torch.train_step(model, optimizer, step)
    scheduler.step()
    progress.step = step
    if step % toy.SAVE_EVERY == 0:
        accelerator.save_state()

toy.report(start, toy_torch.digest(model))
