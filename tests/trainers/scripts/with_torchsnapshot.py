"""torchsnapshot into `snapshot-N/`. It trusts the highest N, marker or not."""

import shutil

import toy
import toy_torch
from torchsnapshot import RNGState, Snapshot, StateDict

run_dir, _ = toy.arguments()
model, optimizer = toy_torch.model_and_optimizer()
progress = StateDict(step=0)
state = {"model": model, "optimizer": optimizer, "progress": progress, "rng": RNGState()}

if found := toy.numbered(run_dir, "snapshot-*"):
    Snapshot(str(found[-1])).restore(state)
start = progress["step"]

for step in range(start + 1, toy.STEPS + 1):
    toy_torch.train_step(model, optimizer, step)
    progress["step"] = step
    if step % toy.SAVE_EVERY == 0:
        Snapshot.take(str(run_dir / f"snapshot-{step}"), state)
        for old in toy.numbered(run_dir, "snapshot-*")[: -toy.KEEP]:
            shutil.rmtree(old)

toy.report(start, toy_torch.digest(model))
