"""Ray Train with one worker and rotation. A run of the same name resumes by itself."""

import os
import socket
import tempfile
from pathlib import Path

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_TRAIN_V2_ENABLED="1")
os.environ.update(RAY_worker_niceness="0")  # At its default of 15, the other tests starve the worker.
os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.2"  # Each save waits for the next check.

import freezing
import numpy
import ray
import ray.train
import toy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


def train() -> None:
    start, weights = 0, numpy.zeros((toy.WIDTH, toy.WIDTH), numpy.float32)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            start, weights = int(Path(directory, "step.txt").read_text()), numpy.load(Path(directory, "weights.npy"))
    for step in range(start + 1, toy.STEPS + 1):
        freezing.before_step(step)
        inputs, targets = toy.batch(step)
        weights = weights - 0.001 * inputs.T @ (inputs @ weights - targets)
        if step % toy.SAVE_EVERY == 0:
            with tempfile.TemporaryDirectory() as directory:
                numpy.save(Path(directory, "weights.npy"), weights)
                Path(directory, "step.txt").write_text(str(step))
                metrics = {"step": step, "start": start, "digest": toy.digest([weights])}
                ray.train.report(metrics, ray.train.Checkpoint(directory))


assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray opens many ports: give it a network of its own"
# Without this file Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
os.environ["HOME"] = tempfile.mkdtemp()
(Path.home() / "ray_bootstrap_config.yaml").write_text("{}")

run_dir, _ = toy.arguments()
ray.init(address="local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
keep = ray.train.CheckpointConfig(num_to_keep=toy.KEEP)
config = ray.train.RunConfig(name=run_dir.name, storage_path=str(run_dir.parent), checkpoint_config=keep)
metrics = DataParallelTrainer(train, run_config=config).fit().metrics
toy.report(metrics["start"], metrics["digest"])
