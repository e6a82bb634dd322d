"""The model and the training step of the PyTorch scripts."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable

import freezing
import torch
import torch.distributed
import toy


def model_and_optimizer(dropout: float = 0.1) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    layers = torch.nn.Linear(toy.WIDTH, toy.WIDTH), torch.nn.Dropout(dropout), torch.nn.Linear(toy.WIDTH, toy.WIDTH)
    model = torch.nn.Sequential(*layers)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def loss(model: torch.nn.Module, step: int) -> torch.Tensor:
    freezing.before_step(step)
    inputs, targets = map(torch.from_numpy, toy.batch(step, rank()))
    return torch.nn.functional.mse_loss(model(inputs), targets)


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, step: int) -> float:
    optimizer.zero_grad()
    value = loss(model, step)
    value.backward()
    optimizer.step()
    return value.item()


def digest(model: torch.nn.Module) -> str:
    return toy.digest(parameter.detach() for parameter in model.parameters())


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def on_ranks(count: int, train: Callable[[], None]) -> None:
    """Forks, which spares each rank the imports, and meets through a file, which opens no port to other hosts."""
    if count == 1:
        return train()
    store = f"file://{tempfile.mkdtemp()}/store"

    def run(rank: int) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
        train()
        torch.distributed.barrier()

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(count)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
