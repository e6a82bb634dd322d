"""A plain PyTorch training script. It saves `step_N.pt`, keeps the last few, and resumes from the newest.

    python examples/train.py runs/toy --steps 200 --save-every 20

Its last line is a digest of the final weights, which is the same however often the run was interrupted.
"""

import argparse
import hashlib
import time
from pathlib import Path

import torch


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small network on made-up data.")
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--keep", type=int, default=3, help="how many checkpoints to keep")
    parser.add_argument("--width", type=int, default=256, help="a checkpoint is 1 MiB at 256 and 50 MiB at 2048")
    parser.add_argument("--pause", type=float, default=0.0, metavar="SECONDS", help="sleep after each step")
    return parser.parse_args()


def checkpoints(run_dir: Path) -> list[Path]:
    """Oldest first."""
    return sorted(run_dir.glob("step_*.pt"), key=lambda path: int(path.stem.removeprefix("step_")))


def main() -> None:
    args = parse_arguments()
    args.run_dir.mkdir(parents=True, exist_ok=True)

    def log(line: str) -> None:
        print(line, flush=True)
        with (args.run_dir / "train.log").open("a") as file:
            print(line, file=file)

    torch.manual_seed(0)
    torch.set_num_threads(1)  # Sums come out differently with a different number of threads.
    model = torch.nn.Sequential(
        torch.nn.Linear(32, args.width),
        torch.nn.ReLU(),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(args.width, args.width),
        torch.nn.ReLU(),
        torch.nn.Linear(args.width, 1),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    done = 0
    if found := checkpoints(args.run_dir):
        saved = torch.load(found[-1])
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["rng"])
        done = saved["step"]
    log(f"resumed from step {done}" if found else "starting from step 0")

    for step in range(done + 1, args.steps + 1):
        inputs = torch.randn(16, 32)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(f"step {step} loss {loss.item():.4f}")
        if step % args.save_every == 0 or step == args.steps:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
            torch.save({"step": step, **state}, args.run_dir / f"step_{step}.pt")
            log(f"saved step_{step}.pt")
            for old in checkpoints(args.run_dir)[: -args.keep]:
                old.unlink()
        time.sleep(args.pause)

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    log(f"weights {hashlib.sha256(weights.numpy().tobytes()).hexdigest()}")


if __name__ == "__main__":
    main()
