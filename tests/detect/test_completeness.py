"""Saves that look finished and are not, and saves that look unfinished and are."""

import json
import os
import shutil
from itertools import islice

import pytest

from ckptsync.disk.excludes import compile_excludes
from tests.detect.bench import SETTLE, Bench
from tests.support import files, layouts

pytestmark = pytest.mark.quick

LONG = 100 * SETTLE


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def committed(bench, writer, step=100, **options):
    bench.do(writer(bench.root, step, **options))
    bench.commit()


def held_back(bench, path, **context):
    """Why it is unfinished, long after: the watcher that saw it all and a new one must agree."""
    warm = bench.save(path, after=LONG, **context)
    cold = {save.path: save for save in bench.cold_detect(**context).saves}[path]
    assert (warm.state, cold.state) == ("unfinished", "unfinished")
    return warm.reason


def test_weights_alone_are_no_trainer_checkpoint(bench):
    committed(bench, layouts.huggingface)
    bench.do(layouts.save_pretrained(bench.root / "checkpoint-200"))
    assert "optimizer.pt" in held_back(bench, "checkpoint-200", trainer="stopped")


def test_a_link_and_metadata_that_come_before_the_shards_prove_nothing(bench):
    bench.do(layouts.link(bench.root / "latest", "step-200"))
    bench.put("step-200/run.json", '{"step": 200}')
    assert "finished" not in bench.states(after=60).values()
    saving = layouts.dcp(bench.root, 200)
    bench.do(islice(saving, 3))
    assert held_back(bench, "step-200") == ".metadata is missing"
    bench.do(saving)
    save = bench.save("step-200")
    assert (save.state, [pointer.path for pointer in save.pointers]) == ("finished", ["latest"])


@pytest.mark.parametrize("trainer", ["unknown", "stopped", "succeeded"])
@pytest.mark.parametrize(
    ("name", "data", "why"),
    [
        ("model.safetensors", files.safetensors(1)[:600], "600 bytes of"),
        ("optimizer.pt", files.torch_zip(1, missing=2), "2 of 4 tensors are missing"),
    ],
    ids=["cut safetensors", "valid zip"],
)
def test_neither_quiet_nor_a_marker_makes_up_for_a_torn_file(bench, name, data, why, trainer):
    bench.do(layouts.huggingface(bench.root, 200))
    bench.put(f"checkpoint-200/{name}", data)
    bench.put("checkpoint-200/trainer_state.json", '{"global_step": 200}')
    assert why in held_back(bench, "checkpoint-200", trainer=trainer)


@pytest.mark.parametrize("states_ranks", [True, False])
def test_a_missing_rank_is_named(bench, states_ranks):
    bench.do(layouts.huggingface(bench.root, 200, ranks=2, states_ranks=states_ranks))
    bench.do(layouts.remove(bench.root / "checkpoint-200/rng_state_1.pth"))
    assert held_back(bench, "checkpoint-200") == "lacks rng_state_1.pth"


def test_a_trainer_may_resume_with_fewer_ranks(bench):
    committed(bench, layouts.huggingface, ranks=4)
    committed(bench, layouts.dcp, ranks=4)
    bench.do(layouts.huggingface(bench.root, 200, ranks=2))
    bench.do(layouts.dcp(bench.root, 200, ranks=2))
    assert set(bench.states().values()) == {"finished"}


@pytest.mark.parametrize(("writer", "path"), [(layouts.dcp, "step-100"), (layouts.huggingface, "checkpoint-100")])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_name_that_is_saved_again_by_fewer_ranks_leaves_the_others_files_out(bench, writer, path, ranks):
    committed(bench, writer, ranks=3)
    old = bench.committed[path].files
    committed(bench, writer, seed=1, ranks=ranks)
    assert len(bench.committed[path].files) == len(old) - 3 + ranks
    assert not bench.committed[path].files.items() & old.items()
    assert bench.detect().loose == ()


@pytest.mark.parametrize("first_size", [500, 1000], ids=["grown", "filled in"])
def test_data_with_no_structure_that_was_seen_half_written_is_not_a_second_save(bench, first_size):
    bench.put("step_1/model.bin", b"\x01" * 1000)
    bench.put("step_1/optimizer.bin", b"\x01" * first_size)
    assert bench.save("step_1").state == "settling"
    bench.put("step_1/optimizer.bin", b"\x02" * 1000)
    assert bench.save("step_1", after=SETTLE).state == "finished"


def test_the_just_in_time_save_says_when_it_is_done(bench):
    bench.put("checkpoint-200/checkpoint-is-incomplete.txt")
    bench.do(layouts.huggingface(bench.root, 200))
    assert "still there" in held_back(bench, "checkpoint-200")
    bench.do(layouts.remove(bench.root / "checkpoint-200/checkpoint-is-incomplete.txt"))
    assert bench.save("checkpoint-200").state == "finished"


def test_the_trainers_state_names_its_best_and_its_metrics(bench):
    bench.do(layouts.huggingface(bench.root, 100))
    bench.do(layouts.huggingface(bench.root, 200, best=100))
    save = bench.save("checkpoint-200")
    assert (save.needs, save.metrics) == (("checkpoint-100",), {"loss": 1 / 200})


def test_a_second_try_holds_nothing_of_the_first(bench):
    bench.do(islice(layouts.dcp(bench.root, 200, ranks=4), 7))
    first_try = bench.scan().nodes
    held_back(bench, "step-200")
    bench.do(layouts.dcp(bench.root, 200, seed=1, ranks=4), watching=True)
    save = bench.save("step-200")
    assert save.state == "finished"
    assert not any(first_try.get(path) == bench.scan().nodes[path] for path in save.files)


@pytest.mark.parametrize(
    ("writer", "newest", "tracker", "text"),
    [
        (layouts.deepspeed, "global_step300", "latest", "global_step300"),
        (layouts.megatron, "iter_0000300", "latest_checkpointed_iteration.txt", "300"),
    ],
)
def test_saves_with_no_tracker_prove_each_other_and_bring_one(bench, writer, newest, tracker, text):
    for step in (100, 200, 300):
        bench.do(writer(bench.root, step))
        bench.do(layouts.remove(bench.root / tracker))
        if step == 100:
            assert [save.reason for save in bench.detect(after=LONG).saves] == [f"{tracker} does not name it"]
    assert list(bench.states(after=SETTLE).values()) == ["finished"] * 3
    assert [(pointer.path, pointer.text) for pointer in bench.save(newest).pointers] == [(tracker, text)]


def test_a_tracker_that_moved_past_a_killed_save_does_not_finish_it(bench):
    committed(bench, layouts.deepspeed)
    bench.do(islice(layouts.deepspeed(bench.root, 200), 7))
    bench.do(layouts.deepspeed(bench.root, 300))
    assert "zero_pp_rank_1" in held_back(bench, "global_step200")
    assert bench.save("global_step300").state == "finished"


def test_shards_that_show_up_after_their_marker_are_waited_for(bench, tmp_path_factory):
    shards = {f"__{rank}_0.distcp": 4 for rank in range(1500)}
    (bench.root / "step-200").mkdir()
    for name in shards:
        (bench.root / "step-200" / name).write_bytes(b"data")
    bench.put("step-200/.metadata", files.dcp_metadata(shards))
    hidden = tmp_path_factory.mktemp("hidden")
    for name in ("__7_0.distcp", "__8_0.distcp"):
        (bench.root / "step-200" / name).rename(hidden / name)
    bench.tick()
    assert bench.save("step-200", after=20).reason == "lacks __7_0.distcp, __8_0.distcp"
    shutil.copytree(hidden, bench.root / "step-200", dirs_exist_ok=True)
    bench.tick()
    save = bench.save("step-200")
    assert (save.state, len(save.files)) == ("finished", 1502)


def test_a_temporary_file_at_its_full_size_holds_the_save_back(bench):
    bench.put("step_200/optimizer.pt", files.torch_zip(1))
    bench.put("step_200/ema.pt", files.torch_zip(2))
    saving = layouts.save_safetensors(bench.root / "step_200/model.safetensors")
    bench.do(islice(saving, 1))
    assert "is still being written" in held_back(bench, "step_200")
    bench.do(saving)
    assert "step_200/model.safetensors" in bench.save("step_200", after=SETTLE).files


@pytest.mark.parametrize("writer", [layouts.numbered_pair, layouts.fixed_pair])
def test_a_temporary_file_beside_a_save_holds_it_back(bench, writer):
    committed(bench, writer)
    model, optimizer = (
        ("model.pt", "optimizer.pt") if writer is layouts.fixed_pair else ("model_200.pt", "optim_200.pt")
    )
    bench.do(layouts.write_and_rename(bench.root / model, files.torch_zip(1)))
    bench.put(f"{optimizer}.tmp", files.torch_zip(2))
    assert held_back(bench, model) == f"{optimizer}.tmp is still being written"


def test_a_first_save_that_was_killed_between_files_shows_beside_the_next(bench):
    bench.put("step_100/model.pt", files.torch_zip(1))
    bench.do(layouts.plain_directory(bench.root, 200))
    assert held_back(bench, "step_100") == "lacks optimizer.pt, which the next save has"


@pytest.mark.parametrize("smaller", ["fewer files", "shorter data"])
@pytest.mark.parametrize("explanation", ["a later save", "exit 0"])
def test_a_smaller_save_waits_for_an_explanation(bench, smaller, explanation):
    def save(step, is_smaller):
        bench.put(f"step_{step}/model.bin", b"\x01" * (5000 if is_smaller and smaller == "shorter data" else 10000))
        if not is_smaller or smaller != "fewer files":
            bench.put(f"step_{step}/optimizer.bin", b"\x01" * 10000)

    save(100, False)
    bench.commit()
    save(200, True)
    assert "the last save" in held_back(bench, "step_200", trainer="stopped")
    if explanation == "exit 0":
        assert bench.save("step_200", trainer="succeeded").state == "finished"
    else:
        save(300, True)
        assert set(bench.states(after=SETTLE).values()) == {"finished"}


@pytest.mark.parametrize(("size", "state"), [(99_000, "finished"), (24 * 4096, "unfinished"), (94_000, "unfinished")])
def test_data_with_no_structure_may_vary_a_little_in_size(bench, size, state):
    bench.put("checkpoint.bin", b"\x01" * 100_000)
    bench.commit()
    bench.put("checkpoint.bin", b"\x01" * size)
    assert bench.save("checkpoint.bin", after=LONG).state == state


def test_a_writer_that_pauses_twice_explains_nothing(bench):
    bench.put("checkpoint.bin", b"\x01" * 100_000)
    bench.commit()
    for size in (30_000, 60_000):
        bench.put("checkpoint.bin", b"\x01" * size)
        assert "shorter" in held_back(bench, "checkpoint.bin")


def test_a_file_that_checks_itself_may_shrink(bench):
    bench.put("last.pt", files.torch_zip(1, size=9000))
    bench.commit()
    bench.put("last.pt", files.torch_zip(1, size=900))
    assert bench.save("last.pt").state == "finished"


def test_a_home_made_loop_under_the_trainers_names_is_accepted_at_its_second_save(bench):
    bench.do(layouts.save_pretrained(bench.root / "checkpoint-100"))
    assert held_back(bench, "checkpoint-100") == "trainer_state.json is missing"
    bench.do(layouts.save_pretrained(bench.root / "checkpoint-200"))
    assert set(bench.states(after=SETTLE).values()) == {"finished"}


@pytest.mark.parametrize("writer", [layouts.fixed_pair, layouts.fixed_directory, layouts.plain_directory])
def test_a_trainer_that_is_never_quiet_still_gets_whole_saves_judged(bench, writer):
    whole, judged = [], []
    for step in range(1, 7):
        for _ in writer(bench.root, step):
            bench.tick()
            judged += [bench.known(save).files for save in bench.detect().saves if save.state == "finished"]
        judged += [bench.known(save).files for save in bench.detect(after=1).saves if save.state == "finished"]
        whole += [bench.known(save).files for save in bench.detect().saves]
    assert whole[-1] in judged
    assert all(stamps in whole for stamps in judged)


def test_a_file_that_is_written_once_is_not_waited_for_again(bench):
    committed(bench, layouts.fixed_pair, step=1)
    bench.do(layouts.fixed_directory(bench.root, 1))
    bench.put("last/notes.txt")
    bench.commit()
    for step in (2, 3):
        for name in ("model.pt", "optimizer.pt"):
            bench.put(f"last/{name}", files.torch_zip((name, step)))
        assert bench.save("last", after=SETTLE).state == ("unfinished" if step == 2 else "finished")


def test_new_weights_beside_an_old_optimizer_are_two_saves_even_with_no_history(bench):
    bench.do(layouts.fixed_pair(bench.root, 100))
    bench.now += LONG
    bench.put("model.pt", files.torch_zip("newer"))
    assert held_back(bench, "model.pt") == "optimizer.pt is still an earlier save's"


def test_what_is_added_to_a_committed_save_is_loose(bench):
    committed(bench, layouts.huggingface)
    before = bench.save("checkpoint-100")
    added = ["checkpoint-100/eval/results.json", "checkpoint-100/model.onnx", "checkpoint-100/notes.txt"]
    for path in added:
        bench.put(path)
    for detected in (bench.detect(after=LONG), bench.cold_detect()):
        assert (detected.saves, list(detected.loose)) == ((before,), added)


def test_a_loader_state_under_the_name_of_a_data_set_is_part_of_the_save(bench):
    bench.do(layouts.plain_directory(bench.root, 100))
    bench.put("step_100/data.pt", files.torch_zip(1, key="x")[:500])
    assert "data.pt is not whole" in held_back(bench, "step_100")


def test_a_copied_directory_is_believed_at_the_first_sync_only(bench):
    bench.do(layouts.huggingface(bench.root, 100))
    os.utime(bench.root / "checkpoint-100/optimizer.pt")
    bench.tick()
    assert held_back(bench, "checkpoint-100") == "trainer_state.json is older than optimizer.pt"
    assert [save.state for save in bench.cold_detect(first_sync=True).saves] == ["finished"]


def test_weights_that_cannot_be_read_are_never_passed_over(bench):
    bench.do(layouts.huggingface(bench.root, 100))
    bench.forbidden.add("checkpoint-100/model.safetensors")
    for _ in range(3):
        save = bench.save("checkpoint-100", after=LONG)
        assert (save.state, save.reason) == ("unreadable", "no permission to read checkpoint-100/model.safetensors")
    bench.forbidden.clear()
    assert bench.save("checkpoint-100").state == "finished"


def test_what_the_user_excluded_is_not_missing(bench):
    committed(bench, layouts.huggingface)
    bench.excludes = compile_excludes(["optimizer.pt", "rng_state*"])
    bench.do(layouts.huggingface(bench.root, 200))
    save = bench.save("checkpoint-200", after=SETTLE)
    assert (save.state, save.role) == ("finished", "resume")
    assert "checkpoint-200/optimizer.pt" not in save.files


def test_nemo_stripping_an_old_checkpoint_does_not_make_it_the_newest(bench):
    committed(bench, layouts.nemo)
    committed(bench, layouts.nemo, step=200)
    old = "checkpoints/gpt--val_loss=0.50-step=100"
    for twin in ("", "-EMA"):
        bench.put(f"{old}{twin}.ckpt", files.torch_zip(twin, size=8))
    save = bench.save(f"{old}.ckpt", after=SETTLE)
    assert (save.state, save.role) == ("finished", "archive")


@pytest.mark.parametrize(("keys", "role"), [("tok_embeddings train_state", "resume"), ("tok_embeddings", "export")])
def test_torchtitans_last_save_of_weights_alone_is_an_export(bench, keys, role):
    bench.put("checkpoint/step-9/__0_0.distcp", "data")
    bench.put("checkpoint/step-9/.metadata", files.dcp_metadata({"__0_0.distcp": 4}, keys.split()))
    assert bench.save("checkpoint/step-9").role == role


def test_ranks_that_each_write_a_marker_are_each_waited_for(bench):
    for rank in range(2):
        bench.put(f"step-5/__{rank}_0.distcp", "data")
    bench.put("step-5/__0.metadata", files.dcp_metadata({"__0_0.distcp": 4}))
    assert held_back(bench, "step-5") == "__1.metadata is missing"
    bench.put("step-5/__1.metadata", files.dcp_metadata({"__1_0.distcp": 4}))
    assert [bench.save("step-5", after).state for after in (0, SETTLE)] == ["settling", "finished"]


def test_orbax_without_a_rename_is_finished_only_by_its_commit_time(bench):
    bench.put("5/default/d/0123", "data")
    for state, why in (('{"commit', "is not whole"), ('{"commit_timestamp_nsecs": null}', "has no commit time")):
        bench.put("5/_CHECKPOINT_METADATA", state)
        assert held_back(bench, "5") == f"_CHECKPOINT_METADATA {why}"
    bench.put("5/_CHECKPOINT_METADATA", '{"commit_timestamp_nsecs": 1}')
    assert bench.save("5").state == "finished"


def test_torchsnapshot_lists_the_pieces_of_a_sharded_tensor(bench):
    piece = {"location": "sharded/w_0", "serializer": "buffer_protocol", "dtype": "torch.float32", "shape": [4]}
    bench.put("5/sharded/w_0", bytes(12))
    bench.put("5/.snapshot_metadata", json.dumps({"manifest": {"0/w": {"shards": [{"tensor": piece}]}}}))
    assert held_back(bench, "5") == "w_0 is cut short"


def test_a_part_may_be_saved_by_fewer_ranks_than_before(bench):
    for step, ranks in ((100, 3), (200, 2)):
        for part in ("model", "optimizer"):
            bench.do(layouts.dcp_into(bench.root / f"step_{step}" / part, step, ranks=ranks))
        bench.commit()
    assert list(bench.committed) == ["step_100", "step_200"]


def test_the_run_directory_may_itself_be_the_checkpoint(bench):
    for seed in range(2):
        saving = layouts.dcp_into(bench.root, seed)
        bench.do(islice(saving, 3))
        held_back(bench, ".")
        bench.do(saving)
        bench.commit()
        assert bench.committed["."].finished_ns == bench.scan().nodes[".metadata"].mtime_ns


def test_a_rolled_back_runs_new_save_is_the_newest(bench):
    committed(bench, layouts.dcp, step=700)
    bench.do(layouts.dcp(bench.root, 200))
    assert [save.step for save in bench.detect().saves] == [700, 200]


def test_rays_pointer_needs_every_checkpoint_that_it_lists(bench):
    for step in (100, 200):
        bench.do(layouts.ray(bench.root, step))
    older, newer = bench.detect().saves
    assert newer.pointers[0].names == (newer.path, older.path)
    alone = json.loads(older.pointers[0].text)
    assert [result["checkpoint_dir_name"] for result in alone["checkpoint_results"]] == [older.path]
