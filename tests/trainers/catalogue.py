"""The real trainers, each with the point in a save at which a kill does the most harm."""

from tests.trainers.harness import Freeze, Trainer

_INSIDE_A_TORCH_FILE = 8
"""torch.save has written this many records when the pickle and a few tensors are out, and the rest are not."""

TRAINERS = {
    "torch-in-place": Trainer(
        "with_torch_save.py",
        "torch tensorboard",
        "last.pt",
        Freeze("write_record", nth=_INSIDE_A_TORCH_FILE),
        ends_like="torch-rename",
    ),
    "torch-rename": Trainer(
        "with_torch_save.py rename", "torch tensorboard", "step_6.pt", Freeze("write_record", nth=_INSIDE_A_TORCH_FILE)
    ),
    # Every shard is whole, and the marker is not there.
    "dcp": Trainer("with_dcp.py", "torch", "step-6", Freeze("write_data"), ends_like="torch-rename"),
    "dcp-async": Trainer(
        "with_dcp.py async", "torch", "step-6", Freeze("_write_item", once="step-9", nth=3), ends_like="torch-rename"
    ),
    "dcp-two-ranks": Trainer(
        "with_dcp.py two-ranks", "torch", "step-6", Freeze("_write_item", rank=1, others_reach="step-9/__0_0.distcp")
    ),
    # Every object is whole, and the marker is not there.
    "torchsnapshot": Trainer(
        "with_torchsnapshot.py", "torchsnapshot", "snapshot-6", Freeze("to_yaml"), ends_like="torch-rename"
    ),
    # Every file is whole, and the last three are absent. The best model, step 3, has to come back too.
    "hf-best-sharded": Trainer(
        "with_hf_trainer.py best sharded",
        "transformers accelerate",
        "checkpoint-6",
        Freeze("save", once="checkpoint-9/optimizer.pt"),
    ),
    # The marker is there, and empty.
    "hf": Trainer(
        "with_hf_trainer.py",
        "transformers accelerate",
        "checkpoint-6",
        Freeze("open", once="checkpoint-9/trainer_state.json"),
    ),
    # Rank 0 finishes, marker and all, while rank 1 has yet to write its random state.
    "hf-two-ranks": Trainer(
        "with_hf_trainer.py two-ranks",
        "transformers accelerate",
        "checkpoint-6",
        Freeze("get_rng_state", rank=1, others_reach="checkpoint-9/trainer_state.json"),
    ),
    # Every file is whole, the last one is absent, and no marker will ever say so.
    "accelerate": Trainer(
        "with_accelerate.py",
        "accelerate",
        "checkpoints/checkpoint_1",
        Freeze("save", once="checkpoints/checkpoint_2/random_states_0.pkl"),
        calls_step_6=1,
        calls_step_12=3,
    ),
    # Across mounts the move is a copy onto the final name. Step 9 is half saved: `last.ckpt` is empty.
    "lightning-copy": Trainer(
        "with_lightning.py",
        "lightning",
        "checkpoints/last.ckpt",
        Freeze("open", once="checkpoints/last.ckpt", is_empty=True),
        ends_like="lightning-link",
        temp_on_another_mount=True,
    ),
    "lightning-link": Trainer(
        "with_lightning.py link",
        "lightning",
        "checkpoints/*step=6.ckpt",
        Freeze("open", once="checkpoints/*step=9.ckpt"),
        temp_on_another_mount=True,
    ),
    "lightning-all": Trainer(
        "with_lightning.py all",
        "lightning",
        "checkpoints/*",
        Freeze("open", once="checkpoints/*step=9.ckpt"),
        ends_like="lightning-link",
        temp_on_another_mount=True,
    ),
    "composer": Trainer(
        "with_composer.py", "", "ep0-ba6-rank0.pt", Freeze("open", once="ep0-ba9-rank0.pt"), has_own_venv=True
    ),
    # Rank 0's files are whole, and rank 1's optimizer is torn.
    "deepspeed": Trainer(
        "with_deepspeed.py",
        "",
        "global_step6",
        Freeze("write_record", nth=2, rank=1, others_reach="global_step9/zero_pp_rank_0_*"),
        has_own_venv=True,
    ),
    # All that is left to do is the rename.
    "orbax": Trainer(
        "with_orbax.py",
        "orbax",
        "6",
        Freeze("open", once="9.orbax-checkpoint-tmp/commit_success.txt"),
        is_on_torch=False,
    ),
    # The files are in their final directory, which the run's snapshot does not list yet.
    "ray": Trainer(
        "with_ray.py",
        "ray",
        "checkpoint_*",
        Freeze("copy_files"),
        is_on_torch=False,
        isolated=True,
    ),
    "keras": Trainer(
        "with_keras.py",
        "keras torch",
        "epoch-2.keras",
        Freeze("writestr", once="epoch-3.keras"),
        calls_step_6=2,
        calls_step_12=4,
    ),
    "keras-backup": Trainer(
        "with_keras.py backup",
        "keras torch",
        "backup/latest.weights.h5",
        Freeze("create_dataset", nth=3),
        ends_like="keras",
        calls_step_6=2,
        calls_step_12=4,
    ),
}
