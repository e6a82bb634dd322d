"""The Hugging Face Trainer, with rotation. Options: `best`, `sharded`, `two-ranks`."""

import functools

import freezing
import torch
import toy
import toy_torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

run_dir, options = toy.arguments()


class Progress(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.start = state.global_step

    def on_step_begin(self, args, state, control, **_):
        freezing.before_step(state.global_step + 1)

    def on_step_end(self, args, state, control, model, **_):
        self.last_weights = toy_torch.digest(model)


def train() -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    if "sharded" in options:
        model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size="8KB")
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (64, 8))]
    keep_best = {"eval_strategy": "steps", "eval_steps": toy.SAVE_EVERY, "metric_for_best_model": "youth"}
    arguments = TrainingArguments(
        output_dir=str(run_dir),
        max_steps=toy.STEPS,
        save_steps=toy.SAVE_EVERY,
        save_total_limit=toy.KEEP,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        load_best_model_at_end="best" in options,
        **(keep_best if "best" in options else {}),
    )
    progress = Progress()
    trainer = Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:2],
        # The first save stays the best, so a resumed run ends on it only if it came back beside the newest.
        compute_metrics=lambda _: {"youth": -trainer.state.global_step},
        callbacks=[progress],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(run_dir) if run_dir.exists() else None)
    if toy_torch.rank() == 0:
        toy.report(progress.start, progress.last_weights + toy_torch.digest(model))


toy_torch.on_ranks(2 if "two-ranks" in options else 1, train)
