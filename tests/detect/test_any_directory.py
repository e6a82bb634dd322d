"""Any jumble of the names and contents that layouts look for: no crash, and no file is passed over."""

import io
import json
import random

import pytest

from ckptsync.detect import Detector
from ckptsync.detect.layouts import explicit
from ckptsync.detect.model import Context, Known, Rules
from ckptsync.disk.excludes import compile_excludes
from ckptsync.disk.scan import Node, Scan
from tests.support import files, layouts

DIRECTORIES = f"""checkpoint-1 checkpoint-2 checkpoints checkpoint_1 step-1 step-2 1 0 last best model optimizer batched
    iter_0000001 mp_rank_00 global_step1 ep0-ba1 backup eval trial_1 {layouts.ray_name(1)} \udcff""".split()
NAMES = f"""model.pt optimizer.pt last.pt model_1.pt optim_1.pt model_2.pt a.bin a.ckpt a-unfinished x.tmp
    model.pt.tmp DONE
    config.json model.safetensors model-00001-of-00002.safetensors model.safetensors.index.json trainer_state.json
    training_args.bin rng_state_1.pth random_states_0.pkl .metadata __0_0.distcp __0.metadata .snapshot_metadata latest
    _CHECKPOINT_METADATA commit_success.txt mp_rank_00_model_states.pt latest_checkpointed_iteration.txt common.pt
    ep0-ba1-rank0.pt latest-rank0.pt checkpoint_manager_snapshot.json latest.weights.h5 training_metadata.json a.keras
    a.index a.data-00000-of-00001 checkpoint train.log a.png preds.pt run.state {explicit.MARKER}""".split()
KEYS = (
    "global_step best_model_checkpoint log_history weight_map manifest item_handlers checkpoint_results files location"
)
IS_EXCLUDED = compile_excludes()


def document(chance, depth=3):
    keys = chance.sample(KEYS.split() + NAMES[:3], 4)
    if not depth or chance.random() < 0.3:
        return chance.choice([None, 1, -1, 1e999, "", "/", "..", "step-1", "model.pt", [], [1], {}])
    return {key: document(chance, depth - 1) for key in keys}


def content(chance, name):
    if chance.random() < 0.8:
        if "json" in name or name in (".snapshot_metadata", "_CHECKPOINT_METADATA"):
            return json.dumps(document(chance)).encode()
        if name.endswith("metadata"):
            return files.dcp_metadata({"__0_0.distcp": 1})
        if name.endswith((".pt", ".pth", ".ckpt", ".state")):
            return files.torch_zip(0, size=8)
    return chance.choice([b"", b"1", b"step-1", b"global_step1", b"../last", b"\xff\0", b'model_checkpoint_path: "a"'])


def jumble(chance, at, nodes, contents):
    """Adds, replaces and removes a few files."""
    for path in [path for path, node in nodes.items() if node.kind != "dir" and chance.random() < 0.1]:
        del nodes[path]
    for _ in range(chance.randrange(1, 4)):
        path = ""
        for name in chance.choices(DIRECTORIES, k=chance.randrange(3)):
            nodes.setdefault(path + name, Node("dir", 0, at * 10**9, 0o755, at))
            path += f"{name}/"
        for name in chance.sample(NAMES, chance.randrange(7)):
            data = contents[path + name] = content(chance, name)
            target = chance.choice([*NAMES[:4], "step-1", ".", "..", "/x"]) if chance.random() < 0.1 else None
            mtime_ns = at * 10**9 - chance.randrange(3)
            nodes[path + name] = Node("symlink" if target else "file", len(data), mtime_ns, 0o644, at, target)


@pytest.mark.parametrize(
    "seeds",
    [[*range(200), 1043, 1862, 3445, 5946, 6153], pytest.param(range(200, 10_000), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
def test_every_file_is_in_a_save_or_a_pointer_or_loose(seeds):
    for seed in seeds:
        check(seed)


def check(seed):
    chance, everything, contents, committed, series = random.Random(seed), {}, {}, {}, {}
    rules = chance.choice([Rules(), Rules(), Rules(markers=("DONE",)), Rules(checkpoint_globs=("step-*", "*.pt"))])
    share = chance.choice(["whole", "whole", "node_0", "follower"])
    detector = Detector(rules, lambda path: io.BytesIO(contents[path]))
    for at in (100, 200, 300):
        jumble(chance, at, everything, contents)
        excluded = {path: node for path, node in everything.items() if node.kind != "dir" and IS_EXCLUDED(path)}
        nodes = {path: node for path, node in everything.items() if path not in excluded}
        detected = detector.detect(Scan("/run", at + 50, nodes, excluded), Context(committed, series, share=share))

        stored = [path for save in (*detected.saves, *detected.remains) for path in save.files]
        stored += [*detected.loose, *(pointer.path for pointer in detected.pointers)]
        named = {item for known in committed.values() for item in known.files.items()}
        owed = {path for path, node in nodes.items() if node.kind != "dir" and (path, node.stamp) not in named}
        # What a new save of its name has left out turns loose once that commits.
        renewed = [committed[s.path] for s in detected.saves if s.state == "finished" and s.path in committed]
        assert owed <= {*stored, *(path for known in renewed for path in known.files)}, f"seed {seed}"
        # A file that a manifest names may have gone on to a save of another name, and then is in both.
        new = [path for path in stored if path in owed and path not in dict(named)]
        assert len(new) == len(set(new)), f"seed {seed}"
        for save in detected.saves:
            if save.state == "finished":
                assert {save.path, *save.markers} - {"."} <= set(save.files), f"seed {seed}"
                stamps = {path: nodes[path].stamp for path in save.files if nodes[path].kind != "dir"}
                known = Known(save.path, save.series, save.step, save.layout, save.role, save.finished_ns, stamps)
                committed[save.path] = series[save.series] = known
