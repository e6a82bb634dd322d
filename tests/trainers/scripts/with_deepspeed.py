"""DeepSpeed's ZeRO stage 1 on two CPU ranks. It loads what `latest` names."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import toy
import toy_torch

# Or it would compile a library for collectives in shared memory, which takes minutes.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
run_dir, _ = toy.arguments()


def train() -> None:
    model, optimizer = toy_torch.model_and_optimizer(dropout=0)  # DeepSpeed saves no random state.
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1, "reduce_bucket_size": 1 << 16}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)
    engine.load_checkpoint(str(run_dir))
    start = engine.global_steps
    for step in range(start + 1, toy.STEPS + 1):
        engine.backward(toy_torch.loss(engine, step))
        engine.step()
        if step % toy.SAVE_EVERY == 0:
            engine.save_checkpoint(str(run_dir))
    if toy_torch.rank() == 0:
        toy.report(start, toy_torch.digest(model))


toy_torch.on_ranks(2, train)
