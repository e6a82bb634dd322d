"""Composer, with rotation and `autoresume`, which follows the link `latest-rank0.pt`."""

import sys
from unittest import mock

import torchmetrics  # noqa: F401  # First, or it would take the stand-in below for the real thing.

# Composer imports torchvision for its image algorithms, and no release of that goes with this build of torch.
for name in ("", ".datasets", ".models", ".models.resnet", ".ops", ".transforms", ".transforms.functional", ".utils"):
    sys.modules[f"torchvision{name}"] = mock.MagicMock(VisionDataset=type("VisionDataset", (), {}))

import composer  # noqa: E402
import torch  # noqa: E402
import toy  # noqa: E402
import toy_torch  # noqa: E402


class Model(composer.ComposerModel):
    def __init__(self, layers: torch.nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, batch: object) -> torch.Tensor:
        return toy_torch.loss(self.layers, int(trainer.state.timestamp.batch) + 1)

    def loss(self, outputs: torch.Tensor, batch: object) -> torch.Tensor:
        return outputs


run_dir, _ = toy.arguments()
layers, optimizer = toy_torch.model_and_optimizer(dropout=0)
trainer = composer.Trainer(
    model=Model(layers),
    optimizers=optimizer,
    train_dataloader=torch.utils.data.DataLoader(range(toy.STEPS + 1)),
    max_duration=f"{toy.STEPS}ba",
    device="cpu",
    seed=0,
    progress_bar=False,
    run_name="toy",
    save_folder=str(run_dir),
    save_interval=f"{toy.SAVE_EVERY}ba",
    save_num_checkpoints_to_keep=toy.KEEP,
    autoresume=True,
)
start = int(trainer.state.timestamp.batch)
trainer.fit()
toy.report(start, toy_torch.digest(layers))
