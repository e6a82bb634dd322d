"""Each trainer's file operations, in its order and with valid bytes, but without the trainer.

A writer takes the run directory, a step and a seed, and yields after every operation: stop iterating to kill it.
The same step with another seed rewrites the same names with other bytes.
"""

import json
import pickle
import random
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.support.files import dcp_metadata, hdf5, keras_zip, safetensors, torch_zip, zip_of

Operations = Iterator[None]
Writer = Callable[..., Operations]


def finish(operations: Operations) -> None:
    for _ in operations:
        pass


def mkdir(path: Path) -> Operations:
    if not path.is_dir():
        yield from mkdir(path.parent)
        path.mkdir()
        yield


def write(path: Path, data: bytes | str) -> Operations:
    """In place: truncate, write half, write the rest."""
    data = data.encode() if isinstance(data, str) else data
    yield from mkdir(path.parent)
    with path.open("wb", buffering=0) as file:
        yield
        for piece in filter(None, (data[: len(data) // 2], data[len(data) // 2 :])):
            file.write(piece)
            yield


def write_and_rename(path: Path, data: bytes | str, temporary: str | None = None) -> Operations:
    staged = path.with_name(temporary or path.name + ".tmp")
    yield from write(staged, data)
    staged.replace(path)
    yield


def link(path: Path, target: str) -> Operations:
    if path.is_symlink():
        path.unlink()
        yield
    path.symlink_to(target)
    yield


def remove(path: Path) -> Operations:
    """As rotation does, one entry at a time."""
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            yield from remove(child)
        path.rmdir()
    else:
        path.unlink()
    yield


def torch_save(path: Path, *seed: object, step: int | None = None) -> Operations:
    yield from write(path, torch_zip((path.name, *seed), step=step))


def save_safetensors(path: Path, *seed: object) -> Operations:
    """The temporary file has its full size before it has its bytes."""
    data, staged = safetensors((path.name, *seed)), path.with_name(f".tmp{_noise(3, path.name, *seed).hex()}")
    yield from mkdir(path.parent)
    staged.write_bytes(bytes(len(data)))
    yield
    staged.write_bytes(data)
    yield
    staged.replace(path)
    yield


def torch_in_place(root: Path, step: int, seed: int = 0) -> Operations:
    yield from torch_save(root / "last.pt", step, seed, step=step)


def torch_by_rename(root: Path, step: int, seed: int = 0) -> Operations:
    yield from write_and_rename(root / f"step_{step:06d}.pt", torch_zip((step, seed)))


def numbered_pair(root: Path, step: int, seed: int = 0) -> Operations:
    yield from torch_save(root / f"model_{step}.pt", seed)
    yield from torch_save(root / f"optim_{step}.pt", seed)


def fixed_pair(root: Path, step: int, seed: int = 0) -> Operations:
    yield from torch_save(root / "model.pt", step, seed, step=step)
    yield from torch_save(root / "optimizer.pt", step, seed)


def plain_directory(root: Path, step: int, seed: int = 0, name: str = "step_{}") -> Operations:
    directory = root / name.format(step)
    yield from write(directory / "config.json", '{"layers": 2}')
    yield from torch_save(directory / "model.pt", step, seed, step=step)
    yield from torch_save(directory / "optimizer.pt", step, seed)


def fixed_directory(root: Path, step: int, seed: int = 0) -> Operations:
    yield from plain_directory(root, step, seed, name="last")


def opaque_directory(root: Path, step: int, seed: int = 0) -> Operations:
    for name in ("a.bin", "b.pt", "c.ckpt"):
        yield from write(root / str(step) / name, _noise(2000, name, step, seed))


def opaque_file(root: Path, step: int, seed: int = 0) -> Operations:
    yield from write(root / f"checkpoint-{step}.bin", _noise(2000, step, seed))


def odd_suffix(root: Path, step: int, seed: int = 0) -> Operations:
    yield from torch_save(root / f"agent_{step}.chk", seed)


def named_in_a_file(root: Path, step: int, seed: int = 0) -> Operations:
    path = f"experiments/chkpts/run.2024_0527_{step:04d}_49.preempt"
    yield from torch_save(root / path, seed, step=step)
    yield from write(root / "preempt/run.dat", f"{path}\n")


def marked_directory(root: Path, step: int, seed: int = 0) -> Operations:
    """For `--marker DONE`."""
    yield from write(root / f"step_{step}/weights.raw", _noise(600, step, seed))
    yield from write(root / f"step_{step}/momentum.raw", _noise(700, step, seed))
    yield from write(root / f"step_{step}/DONE", "")


def dcp_into(directory: Path, *seed: object, ranks: int = 2) -> Operations:
    shards = {f"__{rank}_0.distcp": 900 + rank for rank in range(ranks)}
    for name, size in shards.items():
        yield from write(directory / name, _noise(size, name, *seed))
    yield from write_and_rename(directory / ".metadata", dcp_metadata(shards))


def dcp(root: Path, step: int, seed: int = 0, ranks: int = 2) -> Operations:
    yield from dcp_into(root / f"step-{step}", step, seed, ranks=ranks)


def torchtitan(root: Path, step: int, seed: int = 0) -> Operations:
    yield from dcp_into(root / f"checkpoint/step-{step}", step, seed)


def dcp_parts(root: Path, step: int, seed: int = 0) -> Operations:
    for part in ("model", "optimizer"):
        yield from dcp_into(root / f"step_{step}" / part, part, step, seed, ranks=1)


def torchsnapshot_into(directory: Path, step: int, seed: int = 0) -> Operations:
    batch = f"batched/{uuid.UUID(bytes=_noise(16, step, seed))}"
    yield from torch_save(directory / "0/optim/param_groups/0/betas", step, seed)
    yield from write(directory / batch, _noise(800, step, seed))
    yield from write(directory / "0/model/embedding", _noise(400, step, seed))
    tensor = {"type": "Tensor", "serializer": "buffer_protocol", "dtype": "torch.float32"}
    manifest = {
        "0/model/weight": {**tensor, "location": batch, "shape": [200], "byte_range": [0, 800]},
        "0/model/embedding": {**tensor, "location": "0/model/embedding", "shape": [10, 10], "byte_range": None},
        "0/optim/param_groups/0/betas": {"type": "object", "location": "0/optim/param_groups/0/betas"},
        "0/progress/step": {"type": "int", "serialized_value": str(step)},
    }
    yield from write(directory / ".snapshot_metadata", json.dumps({"world_size": 1, "manifest": manifest}))


def torchsnapshot(root: Path, step: int, seed: int = 0) -> Operations:
    yield from torchsnapshot_into(root / str(step), step, seed)


def save_pretrained(directory: Path, *seed: object, shards: int = 1) -> Operations:
    yield from write(directory / "config.json", '{"model_type": "gpt2"}')
    yield from write(directory / "generation_config.json", '{"do_sample": false}')
    names = [f"model-{n:05d}-of-{shards:05d}.safetensors" for n in range(1, shards + 1)]
    for name in names if shards > 1 else ["model.safetensors"]:
        yield from save_safetensors(directory / name, *seed)
    if shards > 1:
        index = {"weight_map": {f"layer{n}": name for n, name in enumerate(names)}}
        yield from write(directory / "model.safetensors.index.json", json.dumps(index))


def huggingface(
    root: Path,
    step: int,
    seed: int = 0,
    *,
    ranks: int = 1,
    shards: int = 1,
    best: int | None = None,
    states_ranks: bool = True,
) -> Operations:
    """Ranks other than 0 are slow: their files follow the marker."""
    directory = root / f"checkpoint-{step}"
    yield from save_pretrained(directory, step, seed, shards=shards)
    arguments = {"distributed_state": {"num_processes": ranks}} if states_ranks else {}
    records = {"training_args/data.pkl": pickle.dumps(arguments, 2), "training_args/version": b"3\n"}
    yield from write(directory / "training_args.bin", zip_of(records))
    for name in ("optimizer.pt", "scheduler.pt", "rng_state_0.pth" if ranks > 1 else "rng_state.pth"):
        yield from torch_save(directory / name, step, seed)
    state = {
        "global_step": step,
        "best_model_checkpoint": best and str(root / f"checkpoint-{best}"),
        "log_history": [{"step": step - 1, "eval_loss": 9.0}, {"step": step, "loss": 1 / step}],
    }
    yield from write(directory / "trainer_state.json", json.dumps(state))
    for rank in range(1, ranks):
        yield from torch_save(directory / f"rng_state_{rank}.pth", step, seed)


def accelerate(root: Path, step: int, seed: int = 0) -> Operations:
    directory = root / f"checkpoints/checkpoint_{step}"
    yield from torch_save(directory / "random_states_1.pkl", step, seed)
    yield from save_safetensors(directory / "model.safetensors", step, seed)
    for name in ("optimizer.bin", "scheduler.bin", "random_states_0.pkl"):
        yield from torch_save(directory / name, step, seed)


def lightning(root: Path, step: int, seed: int = 0) -> Operations:
    """Across mounts, so copied onto the final name. `last.ckpt` is a link."""
    path = root / f"checkpoints/epoch=0-step={step}-val_loss={1 / step:.3f}.ckpt"
    yield from torch_save(path, seed, step=step)
    yield from link(path.with_name("last.ckpt"), path.name)


def nemo(root: Path, step: int, seed: int = 0) -> Operations:
    stem = f"checkpoints/gpt--val_loss=0.50-step={step}"
    yield from write(root / f"{stem}-unfinished", "")
    yield from torch_save(root / f"{stem}.ckpt", seed)
    yield from torch_save(root / f"{stem}-EMA.ckpt", seed)
    yield from remove(root / f"{stem}-unfinished")


def orbax(root: Path, step: int, seed: int = 0) -> Operations:
    staged, final = root / f"{step}.orbax-checkpoint-tmp", root / str(step)
    state = {"item_handlers": {"default": "StandardCheckpointHandler"}, "commit_timestamp_nsecs": None}
    if staged.exists():
        yield from remove(staged)
    yield from write(staged / "_CHECKPOINT_METADATA", json.dumps(state))
    for block in range(1 + step // 100 % 3):
        yield from write(staged / f"default/d/{_noise(16, step, seed, block).hex()}", _noise(300, step, seed))
    yield from write(staged / "default/manifest.ocdbt", _noise(100, step, seed))
    yield from write(staged / "metrics/metrics", json.dumps({"loss": 1 / step}))
    yield from write(staged / "_CHECKPOINT_METADATA", json.dumps(state | {"commit_timestamp_nsecs": 1}))
    yield from write(staged / "commit_success.txt", "committed")
    if final.exists():
        yield from remove(final)
    staged.rename(final)
    yield


def composer(root: Path, step: int, seed: int = 0, ranks: int = 2) -> Operations:
    for rank in range(ranks):
        yield from torch_save(root / f"ep0-ba{step}-rank{rank}.pt", seed)
    for rank in range(ranks):
        yield from link(root / f"latest-rank{rank}.pt", f"ep0-ba{step}-rank{rank}.pt")


def keras_model(root: Path, step: int, seed: int = 0) -> Operations:
    yield from write(root / f"epoch-{step}.keras", keras_zip((step, seed)))


def keras_backup(root: Path, step: int, seed: int = 0) -> Operations:
    yield from write(root / "backup/latest.weights.h5", hdf5((step, seed)))
    yield from write(root / "backup/training_metadata.json", json.dumps({"epoch": step, "batch": 0}))


def tensorflow(root: Path, step: int, seed: int = 0) -> Operations:
    yield from write_and_rename(root / f"ckpt-{step}.data-00000-of-00001", _noise(900, step, seed))
    yield from write(root / f"ckpt-{step}.index", _noise(90, step, seed) + bytes.fromhex("57fb808b247547db"))
    yield from write_and_rename(root / "checkpoint", f'model_checkpoint_path: "ckpt-{step}"\n')


def deepspeed(root: Path, step: int, seed: int = 0, *, barrier: bool = True) -> Operations:
    """Without the barrier, as in older versions, `latest` is written in place and before rank 1's file."""
    directory = root / f"global_step{step}"
    yield from torch_save(directory / "mp_rank_00_model_states.pt", step, seed)
    yield from torch_save(directory / "zero_pp_rank_0_mp_rank_00_optim_states.pt", step, seed)
    if not barrier:
        yield from write(root / "latest", directory.name)
    yield from torch_save(directory / "zero_pp_rank_1_mp_rank_00_optim_states.pt", step, seed)
    if barrier:
        yield from write_and_rename(root / "latest", directory.name, "latest.tmp.4242")


def megatron(root: Path, step: int, seed: int = 0) -> Operations:
    for rank in range(2):
        yield from torch_save(root / f"iter_{step:07d}/mp_rank_{rank:02d}/model_optim_rng.pt", step, seed, rank)
    yield from write(root / "latest_checkpointed_iteration.txt", str(step))


def megatron_sharded(root: Path, step: int, seed: int = 0) -> Operations:
    directory = root / f"iter_{step:07d}"
    yield from torch_save(directory / "common.pt", step, seed)
    yield from dcp_into(directory, step, seed)
    yield from write(directory / "metadata.json", '{"sharded_backend": "torch_dist"}')
    yield from write(root / "latest_checkpointed_iteration.txt", str(step))


def ray_name(step: int) -> str:
    return f"checkpoint_2026-01-31_09-30-00.{step:06d}"


def ray(root: Path, step: int, seed: int = 0) -> Operations:
    yield from torch_save(root / ray_name(step) / "model.pt", step, seed)
    yield from torch_save(root / ray_name(step) / "optimizer.pt", step, seed)
    steps = sorted(int(path.name[-6:]) for path in root.glob("checkpoint_2*"))
    results = [{"checkpoint_dir_name": ray_name(n), "metrics": {"step": n, "loss": 1 / n}} for n in steps]
    snapshot = {
        "checkpoint_results": results,
        "checkpoint_report_indices": list(range(1, len(steps) + 1)),
        "latest_checkpoint_result": results[steps.index(step)],
    }
    yield from write(root / "checkpoint_manager_snapshot.json", json.dumps(snapshot))


def ultralytics(root: Path, step: int, seed: int = 0) -> Operations:
    yield from write(root / "train2/results.csv", f"epoch,loss\n{step},0.5\n")
    for name in ("last.pt", "best.pt"):
        yield from write(root / "train2/weights" / name, torch_zip((step, seed), step=step))


def timm(root: Path, step: int, seed: int = 0) -> Operations:
    last = root / "last.pth.tar"
    yield from write(root / "tmp.pth.tar", torch_zip((step, seed), step=step))
    if last.exists():
        yield from remove(last)
    (root / "tmp.pth.tar").rename(last)
    yield
    for path in (root / f"checkpoint-{step}.pth.tar", root / "model_best.pth.tar"):
        if path.exists():
            yield from remove(path)
        path.hardlink_to(last)
        yield


def fairseq(root: Path, step: int, seed: int = 0) -> Operations:
    data = torch_zip((step, seed), step=step)
    yield from write_and_rename(root / f"checkpoint_1_{step}.pt", data)
    for name in ("checkpoint_best.pt", "checkpoint_last.pt"):
        yield from write(root / name, data)


def _noise(size: int, *seed: object) -> bytes:
    # The first byte is fixed so that no seed makes the start of a known format.
    return b"\x01" + random.Random(repr(seed)).randbytes(size - 1)
