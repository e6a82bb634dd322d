"""One rule of restore points in each test, on a scripted trainer."""

import asyncio
import json

import pytest

from ckptsync.detect.model import Ending
from ckptsync.errors import NoCheckpoint
from tests.invented.operations import Delete, Pause, Write
from tests.invented.rig import Rig
from tests.support.files import dcp_metadata, safetensors, torch_zip

pytestmark = pytest.mark.quick

TRAIN = Pause(60)


def weights(path, step, size=1024):
    return Write(path, torch_zip((path, step), size))


def with_optimizer(path, step):
    return Write(path, torch_zip((path, step), 3072, key="weight.param_groups"))


def note(path, step):
    return Write(path, json.dumps({"at": step}).encode())


def marked(path, step):
    shard = torch_zip((path, step))
    return [
        Write(f"{path}/__0_0.distcp", shard),
        Write(f"{path}/.metadata", dcp_metadata({"__0_0.distcp": len(shard)})),
    ]


def each_step(save, steps):
    return [operation for step in steps for operation in (*save(step), TRAIN)]


def written(operations):
    return {each.path: each.data for each in operations if isinstance(each, Write)}


def rigged(**options):
    def decorate(story):
        def test():
            Rig(**options).run(story)

        test.__name__ = story.__name__
        return test

    return decorate


def two_folders(step):
    return [note("loop.json", step), weights(f"policy/p_{step}.pt", step), weights("value.pt", step, 2048)]


@rigged()
async def test_a_save_across_folders_comes_back_whole_and_not_mixed_with_the_next(rig):
    await rig.start()
    await rig.play([*each_step(two_folders, (10, 20)), *two_folders(30)[:2], TRAIN])
    assert await rig.kill_trainer() == 0
    for keeps_disk in (True, False):
        await rig.start(keeps_disk=keeps_disk)
        assert written(two_folders(20)).items() <= rig.files().items()
        assert "policy/p_30.pt" not in rig.files()
        await rig.lose_machine()


@rigged()
async def test_a_rollback_brings_the_files_of_that_step_and_holds_after_the_next_preemption(rig):
    def save(step):
        return [*two_folders(step), note(f"meta/m_{step}.json", step)]

    await rig.start()
    await rig.play(each_step(save, range(10, 70, 10)))
    await rig.lose_machine()
    for step in (20, None):
        await rig.start(step=step)
        assert rig.files() == written([note("meta/m_10.json", 10), *save(20)])
        await rig.lose_machine()


@rigged(keep_last=1)
async def test_keep_last_frees_every_part_of_the_old_saves(rig):
    await rig.start()
    await rig.play(each_step(two_folders, range(10, 60, 10)))
    assert sorted(entry["path"] for entry in rig.stored()) == ["policy/p_50.pt", "value.pt"]
    assert len([key for key in rig.sim.bucket.objects if "/pointers/" in key]) == 1


@rigged()
async def test_a_slow_link_finishes_one_save_before_it_begins_a_newer(rig):
    rig.sim.slowness = 12_000  # The trainer saves twice while one file goes up.
    await rig.start()
    await rig.play(each_step(two_folders, range(10, 130, 10)))
    await rig.lose_machine()
    rig.sim.slowness = 1
    await rig.start()
    step = json.loads(rig.files()["loop.json"])["at"]
    assert step >= 50
    assert written(two_folders(step)).items() <= rig.files().items()


@rigged()
async def test_a_marked_save_takes_one_update_of_the_pointer_and_no_wait(rig):
    await rig.start()
    await rig.play([Write("config.yaml", b"lr: 1"), *marked("step-1", 1), Write("notes.txt", b"hello"), TRAIN])
    for step in (2, 3, 4):
        before = rig.pointer()["seq"]
        await rig.play([*marked(f"step-{step}", step), Pause(1)])
        assert rig.pointer()["checkpoint"]["step"] == step
        assert step == 2 or rig.pointer()["seq"] == before + 1
        await rig.play([TRAIN])


def unmarked(step):
    return [weights(f"step_{step}/model.pt", step), weights(f"step_{step}/extra.pt", step)]


@pytest.mark.parametrize(("lived", "expected"), [(1, None), (12, "step_10")])
def test_a_guessed_first_save_counts_only_if_the_trainer_outlived_it(lived, expected):
    async def story(rig):
        await rig.start()
        await rig.play([unmarked(10)[0], Pause(lived)])
        assert await rig.kill_trainer() == 0
        assert [entry["path"] for entry in rig.stored()] == ["step_10"]
        assert await rig.start() == expected

    Rig(under="run").run(story)


@rigged(under="run")
async def test_a_first_save_that_is_made_on_sigterm_counts(rig):
    await rig.start()
    signalled_at = rig.sim.clock.now
    await rig.play([Pause(0.1), *unmarked(10)])
    rig.process.stop(Ending(died_at=rig.sim.clock.now, signalled_at=signalled_at))
    assert await rig.process.exited == 0
    assert await rig.start() == "step_10"


@rigged(under="run")
async def test_a_doubted_first_save_with_its_optimizer_stays_on_a_kept_disk(rig):
    save = [weights("step_10/model.pt", 10), weights("step_10/optimizer.pt", 10)]
    await rig.start()
    await rig.play(save)
    await rig.kill_trainer()
    assert await rig.start(keeps_disk=True) is None
    assert rig.files() == written(save)
    await rig.lose_machine()
    assert await rig.start(checkpoint="step_10") == "step_10"


@rigged()
async def test_a_guess_that_proves_wrong_is_mended_and_not_learnt_from(rig):
    def save(step):
        return [unmarked(step)[0], Pause(25), unmarked(step)[1]]

    await rig.start()
    await rig.play([*save(10), TRAIN, *save(20)[:2]])
    await rig.kill_trainer()
    assert await rig.start() == "step_10"
    assert rig.files() == written(save(10))
    sizes = [entry["size"] for entry in rig.stored() if not entry["abandoned"]]
    assert sizes == [sum(map(len, rig.files().values()))]


@rigged()
async def test_a_last_save_of_weights_alone_fails_the_drain_until_the_user_vouches_for_it(rig):
    def save(epoch):
        return [
            Write(f"epoch_{epoch}/model.safetensors", safetensors(epoch)),
            weights(f"epoch_{epoch}/recipe_state.pt", 1),
        ]

    await rig.start()
    await rig.play([*each_step(save, (0, 1)), save(2)[0]])
    assert await rig.finish() == 5
    assert "sync --finished" in rig.process.verdict.unsafe_lines[0]


@rigged(keep_last=1)
async def test_what_the_trainer_kept_while_it_deleted_later_saves_comes_back(rig):
    await rig.start()
    for epoch, deleted in enumerate([None, None, None, 2, 4, 5], 1):
        rotation = [Delete(f"{deleted}epoch.pth")] if deleted else []
        await rig.play([with_optimizer("checkpoint.pth", epoch), weights(f"{epoch}epoch.pth", epoch), *rotation, TRAIN])
    for _ in range(2):
        await rig.lose_machine()
        assert await rig.start() == "checkpoint.pth"
        assert rig.names() == ["1epoch.pth", "3epoch.pth", "6epoch.pth", "checkpoint.pth"]


@rigged(keep_last=1)
async def test_milestones_are_not_fetched_and_do_not_escape_retention(rig):
    await rig.start()
    for step in range(10, 130, 10):
        rotation = [Delete(f"step-{step - 10}")] if (step - 10) % 20 else []
        await rig.play([*marked(f"step-{step}", step), *rotation, TRAIN])
    await rig.lose_machine()
    await rig.start()
    assert rig.names() == ["step-120"]
    assert len(rig.stored()) == 1


@rigged(keep_last=1)
async def test_a_new_folder_for_each_launch_costs_no_more_with_each_preemption(rig):
    for launch in range(6):
        await rig.start()
        assert len([path for path in rig.files() if path.endswith(".pt")]) == min(launch, 1)
        folder = f"outputs/2026-03-0{launch + 1}/10-15-0{launch}"
        for step in (launch * 20 + 10, launch * 20 + 20):
            await rig.play([weights(f"{folder}/ckpt_{step}.pt", step), TRAIN])
        await rig.lose_machine()
    assert len(rig.stored()) <= 2


@rigged()
async def test_trials_do_not_wait_for_each_other(rig):
    await rig.start()
    for step in (10, 20, 30):
        await rig.play([*marked(f"trial_1/step-{step}", step), *marked(f"trial_2/step-{step}", step), TRAIN])
    await rig.play([*marked("trial_1/step-40", 40), Pause(1)])
    await rig.lose_machine()
    await rig.start()
    assert (rig.names("trial_1"), rig.names("trial_2")) == (["step-40"], ["step-30"])


@rigged()
async def test_a_trainer_that_stops_writing_a_file_is_believed_at_its_second_save_without_it(rig):
    await rig.start()
    await rig.play(each_step(lambda step: [weights(f"ckpt_{step}.pt", step), note("extra.json", step)], (1, 2, 3)))
    await rig.play([weights("ckpt_4.pt", 4), TRAIN])
    assert rig.pointer()["checkpoint"]["step"] == 3
    assert "lacks extra.json" in rig.process.progress.unfinished["ckpt_4.pt"]
    await rig.play([weights("ckpt_5.pt", 5), TRAIN])
    assert rig.pointer()["checkpoint"]["step"] == 5
    await rig.lose_machine()
    with pytest.raises(NoCheckpoint, match="no point to resume from"):
        await rig.start(step=4)


@rigged()
async def test_a_state_file_that_was_edited_by_hand_is_left_alone_on_a_kept_disk(rig):
    await rig.start()
    await rig.play(each_step(lambda step: [weights(f"ckpt_{step}.pt", step), note("loop.json", step)], (1, 2, 3)))
    await rig.kill_trainer()
    await rig.play([note("loop.json", "edited"), TRAIN])
    assert await rig.start(keeps_disk=True) == "ckpt_3.pt"
    assert rig.files()["loop.json"] == note("", "edited").data


@rigged()
async def test_a_series_that_the_trainer_deleted_does_not_come_back_to_it(rig):
    await rig.start()
    await rig.play([weights("interrupted.pt", 5), TRAIN, Delete("interrupted.pt"), TRAIN])
    await rig.play(each_step(lambda step: [weights(f"ckpt_{step}.pt", step)], (10, 20)))
    await rig.lose_machine()
    assert "interrupted.pt" in await rig.restore()
    await rig.start()
    assert rig.names() == ["ckpt_20.pt"]


@rigged()
async def test_a_state_file_that_was_deleted_from_the_bucket_is_sent_again(rig):
    await rig.start()
    await rig.play(each_step(two_folders, (10, 20)))
    for key in [key for key in rig.sim.bucket.objects if "/pointers/" in key]:
        del rig.sim.bucket.objects[key]
    rig.sim.expects_damage = True
    await asyncio.sleep(90)
    await rig.play([*two_folders(30)[:1], TRAIN])
    await rig.lose_machine()
    await rig.start()
    assert rig.files() == written(two_folders(20))


@rigged()
async def test_syncs_from_cron_learn_what_belongs_together(rig):
    def save(step):
        return [weights(f"ckpt_{step}.pt", step), note("loop.json", step)]

    rig.without_watcher()
    for operations in (save(1), save(2), save(3)[:1]):
        await rig.play([*operations, TRAIN])
        assert await rig.sync() == 0
    assert await rig.start() == "ckpt_2.pt"
    assert rig.files() == written(save(2))


LAYOUT = {"checkpoints": "out/g{step}", "tracker": "out/at", "companions": ["rng/r{step}.dat", "loop.json"]}


def declared(step):
    return [
        note("loop.json", step),
        Write(f"out/g{step}/blob", b"w" * 900 + bytes([step])),
        Write("out/at", str(step).encode()),
        Pause(30),
        Write(f"rng/r{step}.dat", bytes([step]) * 20),
    ]


@pytest.mark.parametrize("cut", range(1, 5))
@pytest.mark.parametrize("saves", [(), (1,)])
def test_a_declared_layout_leaves_nothing_to_guess_even_in_the_first_save(saves, cut):
    async def story(rig):
        await rig.start()
        await rig.play([*each_step(declared, saves), *declared(2)[:cut], TRAIN])
        await rig.kill_trainer()
        assert await rig.start() == ("out/g1" if saves else None)
        assert rig.files() == (written(declared(1)) if saves else {})

    Rig(layout=[LAYOUT]).run(story)


@rigged()
async def test_two_trainers_in_step_do_not_wait_for_each_other(rig):
    def save(folder, step):
        state = Write(f"{folder}/checkpoint-{step}/trainer_state.json", json.dumps({"global_step": step}).encode())
        return [*(weights(f"{folder}/checkpoint-{step}/{name}.pt", step) for name in ("model", "optimizer")), state]

    await rig.start()
    await rig.play([*each_step(lambda step: save("bert", step) + save("gpt", step), (10, 20, 30)), *save("bert", 40)])
    assert await rig.finish() == 0
    assert "bert/checkpoint-40/model.pt" in await rig.restore()


@rigged()
async def test_a_torn_experiment_holds_back_no_other_that_was_found_beside_it(rig):
    torn = Write("ablation/step_10/model.pt", torch_zip(1)[:300])
    rig.without_watcher()
    await rig.play([weights("baseline/ckpt_10.pt", 10), torn, weights("wider/last.pt", 3), TRAIN])
    await rig.sync()
    assert sorted(await rig.restore()) == ["baseline/ckpt_10.pt", "wider/last.pt"]


@rigged()
async def test_a_rollback_to_a_save_whose_other_half_was_never_stored_is_refused(rig):
    def save(step):
        return [weights(f"epoch={step}.ckpt", step), weights("last.ckpt", step)]

    rig.without_watcher()
    await rig.play(each_step(save, (1, 2)))
    await rig.start(keeps_disk=True)
    await rig.play(each_step(save, (3, 4)))
    await rig.lose_machine()
    with pytest.raises(NoCheckpoint, match=r"last\.ckpt is not stored as it was then"):
        await rig.start(step=1)
    assert await rig.start(checkpoint="epoch=1.ckpt") == "epoch=1.ckpt"


def with_own_optimizer(path, step):
    return [weights(f"{path}/{name}.pt", step) for name in ("model", "optimizer")]


def hugging_face(step):
    state = json.dumps({"global_step": step}).encode()
    return [*with_own_optimizer(f"checkpoint-{step}", step), Write(f"checkpoint-{step}/trainer_state.json", state)]


@pytest.mark.parametrize("name", ["wer_{}.txt", "results/{}.json", "glorp_{}.json", "shard_{}.dat", "glorp_{}.dat"])
def test_what_somebody_adds_after_each_marked_save_holds_none_back(name):
    async def story(rig):
        def save(step):
            return [*hugging_face(step), Pause(1), Write(name.format(step), b"1" * (900 if ".dat" in name else 9))]

        await rig.start()
        await rig.play([*each_step(save, (10, 20, 30)), *hugging_face(40), Pause(0.5)])
        await rig.kill_trainer()
        assert await rig.start(keeps_disk=True) == "checkpoint-40"
        await rig.lose_machine()
        await rig.start()
        assert name.format(30) in rig.files()

    Rig(under="run").run(story)


@rigged()
async def test_experiments_with_no_marker_that_save_in_step_stay_apart(rig):
    def save(step, names=("alice", "bob")):
        return [write for name in names for write in with_own_optimizer(f"{name}/step_{step}", step)]

    await rig.start()
    await rig.play([*each_step(save, (10, 20)), *save(30, ["alice"]), TRAIN])
    await rig.lose_machine()
    await rig.start()
    assert (rig.names("alice"), rig.names("bob")) == (["step_30"], ["step_20"])


@rigged()
async def test_a_copy_in_any_order_resumes_from_its_highest_step(rig):
    actors = [write for step in (1000, 800, 900) for write in with_own_optimizer(f"actor/step_{step}", step)]
    rig.without_watcher()
    await rig.play(
        [*actors, *(weights(f"critic/{step}.pt", step) for step in (1000, 800, 900)), note("loop.json", 1000), TRAIN]
    )
    await rig.sync()
    assert await rig.start() == "actor/step_1000"
    assert rig.files()["loop.json"] == note("", 1000).data


@rigged()
async def test_notes_that_were_written_with_the_saves_and_edited_since_stay_edited(rig):
    await rig.start()
    await rig.play(each_step(lambda step: [note("notes.md", step), *hugging_face(step)], (10, 20)))
    await rig.play([note("notes.md", "edited"), TRAIN])
    await rig.lose_machine()
    await rig.start()
    assert rig.files()["notes.md"] == note("", "edited").data


@rigged()
async def test_a_companion_that_is_never_whole_does_not_hold_latest_for_ever(rig):
    def save(step):
        return [weights(f"ckpt_{step}.pt", step), Write(f"extra/z_{step}.pt", torch_zip(step)[:500])]

    await rig.start()
    await rig.play(each_step(save, (10, 20, 30, 40)))
    assert rig.pointer()["checkpoint"]["step"] == 40


@rigged()
async def test_weights_with_no_marker_after_marked_saves_are_no_final_model(rig):
    await rig.start()
    await rig.play([*each_step(hugging_face, (10, 20)), hugging_face(30)[0]])
    assert await rig.kill_trainer() == 0


@rigged(keep_last=1)
async def test_a_best_that_was_pruned_before_the_trainer_spared_it_is_stored_again(rig):
    await rig.start()
    for step in range(1, 8):
        await rig.play([*marked(f"step-{step}", step), *([Delete(f"step-{step - 2}")] if step != 4 else []), TRAIN])
    await rig.lose_machine()
    assert await rig.start() == "step-7"
    assert rig.names() == ["step-2", "step-7"]
