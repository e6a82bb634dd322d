"""Lightning, with the top two and `last.ckpt`: a second file, or with `link` a symlink. `all` keeps every save."""

import lightning
import torch
import toy
import toy_torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model, self.optimizer = toy_torch.model_and_optimizer(dropout=0)  # Lightning saves no random state.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def on_train_start(self) -> None:
        self.start = self.global_step

    def training_step(self, batch: object) -> torch.Tensor:
        self.log("score", float(self.global_step))
        return toy_torch.loss(self.model, self.global_step + 1)


run_dir, options = toy.arguments()
save_last = "link" if "link" in options else True
keep = {"save_top_k": -1} if "all" in options else {"monitor": "score", "mode": "max", "save_top_k": toy.KEEP}
saver = ModelCheckpoint(run_dir / "checkpoints", save_last=save_last, **keep)
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=toy.STEPS // toy.SAVE_EVERY,
    callbacks=[saver],
    logger=CSVLogger(run_dir),
    log_every_n_steps=1,
    enable_progress_bar=False,
    enable_model_summary=False,
)
module = Module()
trainer.fit(module, torch.utils.data.DataLoader(range(toy.SAVE_EVERY)), ckpt_path="last")
toy.report(module.start, toy_torch.digest(module))
