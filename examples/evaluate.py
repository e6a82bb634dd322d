"""Scores each checkpoint of train.py as it is committed, on any machine, and exits when the run has ended.

    ckptsync run toy DEST --keep-last 1 --keep-best val_loss:min --wait-for eval -- python examples/train.py toy
    python examples/evaluate.py DEST

It may be killed at any moment: started again, it goes on with the first checkpoint that it has not acknowledged.
"""

import argparse

import torch
from torch.nn.functional import linear, mse_loss

import ckptsync


def validation_loss(weights: dict[str, torch.Tensor]) -> float:
    inputs = torch.randn(512, 32, generator=torch.Generator().manual_seed(1))
    hidden = linear(inputs, weights["0.weight"], weights["0.bias"]).relu()
    hidden = linear(hidden, weights["3.weight"], weights["3.bias"]).relu()
    outputs = linear(hidden, weights["5.weight"], weights["5.bias"])
    return mse_loss(outputs, inputs.sin().sum(dim=1, keepdim=True)).item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Score each checkpoint of train.py.")
    parser.add_argument("dest", help="the run's destination")
    parser.add_argument("--consumer", default="eval", help="the name that the trainer's --wait-for gives")
    args = parser.parse_args()

    with ckptsync.Destination(args.dest) as dest:
        for checkpoint in dest.follow(args.consumer):
            with checkpoint.open() as file:
                loss = validation_loss(torch.load(file, weights_only=True)["model"])
            print(f"step {checkpoint.step} val_loss {loss:.6f}", flush=True)
            checkpoint.ack({"val_loss": loss})
        if best := dest.best("val_loss:min", missing_ok=True):
            print(f"best {best.path}")


if __name__ == "__main__":
    main()
