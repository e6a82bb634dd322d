"""torch.save onto `last.pt`, or with `rename` to a temporary name and then `step_N.pt`. TensorBoard logs beside."""

import torch
import toy
import toy_torch
from torch.utils.tensorboard import SummaryWriter

run_dir, options = toy.arguments()
model, optimizer = toy_torch.model_and_optimizer()
board = SummaryWriter(run_dir / "tensorboard")

start = 0
if found := toy.numbered(run_dir, "step_*.pt") if "rename" in options else list(run_dir.glob("last.pt")):
    saved = torch.load(found[-1])
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["rng"])
    start = saved["step"]

for step in range(start + 1, toy.STEPS + 1):
    board.add_scalar("loss", toy_torch.train_step(model, optimizer, step), step)
    board.flush()
    if step % toy.SAVE_EVERY:
        continue
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
    if "rename" in options:
        torch.save(state | {"step": step}, run_dir / f"step_{step}.pt.tmp")
        (run_dir / f"step_{step}.pt.tmp").rename(run_dir / f"step_{step}.pt")
        for old in toy.numbered(run_dir, "step_*.pt")[: -toy.KEEP]:
            old.unlink()
    else:
        torch.save(state | {"step": step}, run_dir / "last.pt")

board.close()
toy.report(start, toy_torch.digest(model))
