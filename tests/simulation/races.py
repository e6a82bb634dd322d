"""Each race that the protocol must survive, played step by step, with the guard that stands in its way."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ckptsync.history.choose import Ask
from ckptsync.stores.base import Expect
from tests.simulation import guards
from tests.simulation.cluster import Simulation
from tests.simulation.disk import RUN
from tests.simulation.loop import require
from tests.simulation.miniature import SECONDS_BETWEEN_CHECKS
from tests.simulation.oracle import POINTER
from tests.simulation.store import Trap
from tests.simulation.trainer import LINK, LOG, Style, Trainer


@dataclass(frozen=True)
class Race:
    scenario: Callable
    guard: Callable
    harm: str
    """A pattern for the violation that follows once the guard is out."""
    style: Style
    settings: dict

    def run(self, seed=0, echo=None):
        Simulation(seed, self.style, echo=echo, **self.settings).run(self.scenario)


def race(guard, harm, style=None, **settings):
    return lambda scenario: Race(scenario, guard, harm, style or Style(), settings)


async def _files_are_up(sim, job):
    """The job dies when the files of a save are stored, and its manifest is not."""
    manifest = sim.hold("put", ".ckptsync/manifests/*", then=job.kill)
    await job.trainer.save()
    await sim.caught(manifest)


@race(guards.retired_names_get_versioned_keys, "P2: step-1/.* lost", Style(repeats_itself=True), keep_last=1)
async def an_old_epochs_delete_lands_on_the_same_bytes(sim):
    old = await sim.started(saves=1)
    delete = sim.hold("delete", "step-1/*.distcp", then=old.freeze)
    await old.trainer.save()
    await sim.caught(delete)
    new = await sim.started()
    await sim.until(lambda: "step-1/__0_0.distcp" not in sim.bucket.objects, "the new writer to finish the purge")
    new.trainer.step = 0
    await sim.committed(await new.trainer.save())
    sim.release(delete)
    old.thaw()
    await sim.check_restore(new.trainer.last)


@race(guards.retired_names_get_versioned_keys, "P2: step-1/.* lost", Style(repeats_itself=True))
async def a_delete_that_timed_out_lands_after_the_name_is_saved_again(sim):
    await _files_are_up(sim, await sim.started())
    delete = sim.hold("delete", "step-1/*.distcp")
    job = await sim.started()
    await sim.until(lambda: "step-1/__0_0.distcp" not in sim.bucket.objects, "the resent delete")
    await sim.committed(await job.trainer.save())
    sim.release(delete)
    await sim.check_restore(job.trainer.last)


@race(guards.each_save_has_its_own_versioned_keys, "P2: last/config.json .* lost", Style("marker", slots=1))
async def retention_takes_the_oldest_save_of_a_file_that_never_changes(sim):
    job = await sim.started(saves=5)
    require(len(sim.oracle.listed) < 5, "nothing was removed")
    await sim.check_restore(job.trainer.last)


@race(guards.a_copy_is_conditional_on_its_source, "P2: the first job's log", Style(logs=True))
async def a_copy_aside_lands_after_its_source_was_replaced(sim):
    first = await sim.started(saves=1)
    await first.drain()
    log, copy = sim.bucket.data(LOG), sim.hold("copy", "_epochs/*")
    second = await sim.started()
    second.machines[0].volume.store(f"{RUN}/{LOG}", b"begun anew\n")
    await sim.until(lambda: sim.bucket.data(LOG) == b"begun anew\n", "the new log")
    sim.release(copy)
    require(sim.bucket.data(f"_epochs/1/{LOG}") == log, "P2: the first job's log is lost")


@race(guards.markers_are_published_after_the_commit, "P5: step-1/.metadata")
async def a_fenced_writers_marker_lands_over_its_successors_files(sim):
    old = await sim.started()
    marker = sim.hold("put", "*step-1/.metadata", then=old.freeze)
    await old.trainer.save()
    await sim.caught(marker)
    new = await sim.started()
    own_marker = sim.hold("put", "*step-1/.metadata", then=new.freeze)
    await new.trainer.save()
    await sim.caught(own_marker)
    sim.release(marker)
    old.thaw()
    new.thaw()
    await sim.check_restore(new.trainer.last)


@race(guards.no_pointer_body_comes_twice, "a swap has landed twice")
async def the_pointer_returns_to_an_earlier_body_before_a_late_swap(sim):
    def ack(outcome):
        return sim.aside("swap", lambda run: run.with_acks([run.latest.id], "evaluator", outcome, {})).exited

    await (await sim.started(saves=1)).drain()
    await ack("failed")
    swap = sim.hold("put", POINTER)
    await ack("skipped")
    await ack("failed")
    sim.release(swap)
    require(sim.oracle.pointer["checkpoint"]["acks"] == {"evaluator": "failed"}, "a swap has landed twice")


@race(guards.an_update_is_resent_until_answered, "P2: .*manifests")
async def a_swap_lands_after_it_was_read_back(sim):
    job = await sim.started()
    swaps = sim.hold("put", POINTER, times=1000)
    await job.trainer.save()
    await sim.caught(swaps)
    await asyncio.sleep(3)
    sim.release(swaps)
    await sim.check_restore(job.trainer.last)


@race(guards.a_marker_vouches_only_for_older_files, "P1: last is committed", Style("marker", slots=1, clashes=True))
async def a_name_is_half_rewritten_under_its_old_marker(sim):
    job = await sim.started(saves=1)
    await job.trainer.save(stalling_after=("last/shard-rank0.bin", 10))
    await sim.check_restore(job.trainer.last)


@race(guards.a_fenced_watcher_exits, "P1: .* has taken the run back")
async def a_fenced_pods_sidecar_is_restarted(sim):
    old = await sim.started(saves=1)
    old.freeze()
    new = await sim.started(saves=1)
    old.thaw()
    for _ in range(3):
        await old.trainer.save()
        await asyncio.sleep(3)
    require(old.pods[0].process.exit_code == 4, "the restarted sidecar does not exit 4")
    await sim.check_restore(new.trainer.last)


@race(guards.the_epoch_is_recorded_last, "P2: .* a restore gives last .step 1", Style(slots=1))
async def a_trainer_starts_from_nothing_after_a_restore_that_was_cut_short(sim):
    first = await sim.started(saves=2)
    await first.drain()
    second = sim.job()
    fetch = sim.hold("get", "*last/*.distcp", then=second.kill)
    await second.start()
    await sim.caught(fetch)
    third = sim.job(second.machines, first=None)
    await third.start()
    third.pods[0].freeze()
    await third.trainer.save()
    third.thaw()
    await asyncio.sleep(10)
    await sim.check_restore(first.trainer.last)


@race(guards.the_nonce_fences, "P[12]: ")
async def a_requeued_job_shares_its_predecessors_directory(sim):
    old = await sim.started(saves=1)
    swap = sim.hold("put", POINTER, then=old.freeze)
    await old.trainer.save()
    await sim.caught(swap)
    old.is_over = True
    # The predecessor's save is rotated away, so its successor clears up what was stored of it.
    old.machines[0].volume.remove(f"{RUN}/step-2")
    new = await sim.started(old.machines, first=None)
    await sim.until(lambda: "step-2/__0_0.distcp" not in sim.bucket.objects, "the leftovers to go")
    old.thaw()
    require(await old.pods[0].process.exited == 4, "the predecessor does not exit 4")
    new.trainer.step = 2
    await sim.check_restore(await new.trainer.save())


@race(guards.a_rollback_sets_the_checkpoint, "P1: .* which a rollback abandoned")
async def a_rolled_back_run_is_preempted_before_its_next_save(sim):
    await (await sim.started(saves=3)).drain()
    rolled_back = await sim.started(rollback=1)
    rolled_back.kill()
    job = await sim.started()
    require(job.resumed_from.step == 1, f"P1: it resumes from {job.resumed_from}")


@race(guards.trainer_pointers_are_recorded_with_their_save, "P5: no trainer pointer", Style(links=True, interval=0.5))
async def the_trainers_pointer_is_always_ahead_of_a_slow_link(sim):
    job = await sim.started()
    sim.slowness = 200
    job.train()
    await sim.until(lambda: sim.oracle.commits >= 4, "commits")
    require(sim.bucket.data(f"{LINK}.symlink"), "P5: no trainer pointer was ever published")


@race(guards.added_files_are_loose, "P1: step-1 is committed")
async def a_result_lands_in_an_old_checkpoint(sim):
    job = await sim.started(saves=2)
    job.machines[0].volume.store(f"{RUN}/step-1/eval_results.json", b"{}")
    await sim.until(lambda: "step-1/eval_results.json" in sim.bucket.objects, "the result")
    await asyncio.sleep(3)
    await sim.check_restore(job.trainer.last)


@race(guards.named_paths_are_never_loose, "P2: step-1/.* lost")
async def a_committed_file_is_changed(sim):
    job = await sim.started(saves=1)
    job.machines[0].volume.store(f"{RUN}/step-1/__0_0.distcp", b"scribbled over")
    await asyncio.sleep(20)
    await sim.check_restore(job.trainer.last)


@race(guards.a_mirrored_object_is_copied_before_it_is_replaced, "P2: last/.* lost", Style(slots=1))
async def a_name_is_published_over_a_save_that_is_still_listed(sim):
    job = await sim.started(saves=2)
    await sim.check_restore(job.trainer.last)


@race(guards.a_file_that_changed_voids_the_try, "P1: last is", Style("marker", slots=1, clashes=True), pin_budget=1)
async def a_file_is_overwritten_between_two_tries_at_its_upload(sim):
    job = await sim.started()
    shard = sim.hold("put", "last/shard-rank0.bin", times=1000)
    await job.trainer.save()
    await sim.caught(shard)
    await job.trainer.save(stalling_after=("last/shard-rank0.bin", 10), meanwhile=sim.network.calm)
    await sim.check_restore(job.trainer.last)


@race(guards.a_successor_knocks, "P2: the last save .* is lost")
async def a_job_is_replaced_while_its_watcher_rests_and_then_saves_once_more(sim):
    old = await sim.started(saves=1)
    await asyncio.sleep(20)
    starting = sim.spawn((new := sim.job()).start())
    await asyncio.sleep(11)
    save = await old.trainer.save()
    await old.drain()
    require(await starting and new.resumed_from is save, f"P2: the last save of {old.name} is lost")


@race(guards.early_parts_are_hashed_again, "P1: step-1 is committed", Style(parts=4, seeks_back=True, pace=0.5))
async def the_trainer_seeks_back_into_a_part_that_has_gone_up(sim):
    job = await sim.started(saves=1)
    await sim.check_restore(job.trainer.last)


_FROZEN = Style("file", slots=1, parts=3, has_frozen_weights=True)


@race(guards.a_reused_source_names_the_previous_checkpoint, "P2: last.* lost", _FROZEN)
async def after_a_rollback_the_plain_name_has_another_saves_blocks(sim):
    first = await sim.started(saves=1)
    base = Ask(checkpoint=sim.oracle.pointer["checkpoint"]["id"])
    first.trainer.style = replace(_FROZEN, has_frozen_weights=False)
    await sim.committed(await first.trainer.save())
    await first.drain()
    sim.hold("copy", "last.safetensors", times=1000)
    job = await sim.started(rollback=1, ask=base)
    await sim.check_restore(await job.trainer.save())
    require(sim.bucket.parts["reused"], "the race was not reached: no block was reused")


@race(guards.a_reused_block_is_conditional_on_its_source, "P2: last.* lost", _FROZEN)
async def a_source_is_replaced_between_its_choice_and_the_copy(sim):
    def replace_source(request):
        source = request.args[-1].key
        # As the publish of a later save does it: first to the versioned key, then over the mirrored key.
        data, stat = sim.bucket.objects[source]
        home = f".ckptsync/data/{sim.oracle.pointer['checkpoint']['id']}/0/{source}"
        sim.bucket.put(home, data, Expect.ABSENT, stat.metadata)
        sim.bucket.put(source, bytes(len(data)), Expect.ANYTHING, {})

    job = await sim.started(saves=1)
    sim.network.traps.append(copy := Trap("copy_part", "*", replace_source))
    save = await job.trainer.save()
    await sim.caught(copy)
    await sim.check_restore(save)


@race(guards.the_highest_step_is_kept, "P2: the run had reached step 4", keep_last=1)
async def a_trainer_forgets_its_resume_flag(sim):
    job = await sim.started(saves=4)
    highest = job.trainer.last
    job.trainer.start_from_0()
    for _ in range(2):
        await asyncio.sleep(3)
        await sim.committed(await job.trainer.save())
    await job.drain()
    restored, _ = await sim.restore(Ask(step=4))
    require(restored is highest, f"P2: step 4 restores as {restored}")


@race(guards.the_same_bytes_are_no_new_save, "P1: `latest` went back", Style("file", slots=2))
async def every_file_is_touched_in_name_order(sim):
    job = await sim.started(saves=2)
    await sim.touch(job.machines[0].volume)
    await asyncio.sleep(10)
    require(sim.oracle.commits == 2, "a touch has made a commit")
    await sim.check_restore(job.trainer.last)


@race(guards.steps_decide_where_times_are_in_doubt, "P1: `latest` went back|P2: .* a restore gives step-1", keep_last=1)
async def a_run_is_first_synced_from_a_copy_whose_lowest_step_is_the_newest(sim):
    original, (machine,) = sim.job(), sim.machines()
    trainer = Trainer(original, sim.style, sim.oracle, sim.rng)
    for _ in range(3):
        await trainer.save()
    await sim.copy(original.machines[0].volume, machine.volume, reversed)
    await asyncio.sleep(5)
    require(await sim.job([machine]).pods[0].start("sync").exited == 0, "the sync fails")
    restored, _ = await sim.restore()
    require(restored is trainer.last, f"P2: the run has got to {trainer.last}, and a restore gives {restored}")


@race(guards.a_deleted_object_is_sent_again, "P2: the restore fails")
async def a_file_of_the_latest_checkpoint_is_deleted_from_the_bucket(sim):
    job = await sim.started(saves=1)
    sim.delete("step-1/__0_0.distcp")
    await asyncio.sleep(2 * SECONDS_BETWEEN_CHECKS)
    await sim.check_restore(job.trainer.last)


@race(guards.a_deleted_pointer_is_put_back, "refuses its own run: the pointer was deleted")
async def the_pointer_is_deleted_under_a_live_writer(sim):
    job = await sim.started(saves=2)
    sim.delete(POINTER)
    await sim.until(lambda: POINTER in sim.bucket.objects, "the pointer")
    await sim.check_restore(job.trainer.last)
    await sim.check_restore(await job.trainer.save())


@race(
    guards.a_save_in_passing_leaves_the_pin_budget_alone,
    "liveness: .* have committed",
    Style(keeps=1, parts=8, pace=0.05),
    connections=1,
)
async def an_upload_outlasts_two_saves_on_a_disk_that_holds_less_than_four(sim):
    job = await sim.started(saves=1)
    volume, progress = job.machines[0].volume, job.pods[0].process.progress
    volume.capacity = int(3.9 * volume.used_bytes())
    interval, sim.slowness = 4.0, 90
    unsafe = []
    for _ in range(12):
        began = sim.clock.now
        unsafe.append((await job.trainer.save(), sim.clock.now))
        await asyncio.sleep(began + interval - sim.clock.now)
        unsafe = [(save, at) for save, at in unsafe if save.serial > sim.oracle.latest.serial]
        lag = job.machines[0].now() - (progress.unsafe_since or math.inf)
        require(lag > sim.clock.now - unsafe[0][1] - 1, f"P7: the lag is {lag:.1f} s, and {unsafe[0][0]} is not safe")
    require(progress.skipped.total(), "the race was not reached: no save was skipped")
    require(sim.oracle.commits - 1 >= 3, f"liveness: {sim.oracle.commits - 1} of 12 saves have committed")
