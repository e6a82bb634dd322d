"""The faults that seeds have found. A seed means another run after any change, so each is kept as a scenario."""

import asyncio
import io
import json
from copy import copy
from dataclasses import replace

from ckptsync.format.labels import Label
from ckptsync.history.pending_work import PendingSave, PendingWork
from ckptsync.stores.base import Expect
from ckptsync.upload.footprint import Footprint
from tests.simulation.cluster import Simulation
from tests.simulation.disk import RUN
from tests.simulation.oracle import POINTER
from tests.simulation.store import Trap
from tests.simulation.trainer import LINK, LOG, TRACKER, Save, Style, Trainer
from tests.support.files import torch_zip


def simulated(style=None, **settings):
    def as_test(scenario):
        def test():
            Simulation(0, style, echo=print, **settings).run(scenario)

        return test

    return as_test


@simulated(Style(slots=1, links=True))
async def test_a_restarted_writer_withdraws_a_trainer_pointer_that_it_did_not_publish(sim):
    job = await sim.started(saves=1)
    swap = sim.hold("put", POINTER, then=job.pods[0].process.kill)
    await job.trainer.save()
    await sim.caught(swap)
    sim.release(swap)
    await sim.until(lambda: job.trainer.last.is_shown_by(sim.bucket.data), "the mirrored keys")
    await sim.until(lambda: sim.bucket.data(f"{LINK}.symlink") == b"last", "the link")


@simulated(Style(repeats_itself=True))
async def test_a_save_with_the_bytes_of_an_abandoned_one_commits(sim):
    await (await sim.started(saves=2)).drain()
    job = await sim.started(rollback=1)
    job.pods[0].freeze()
    await job.trainer.save()
    job.pods[0].process.kill()
    await asyncio.sleep(2)
    job.thaw()
    await sim.check_restore(job.trainer.last)


@simulated(Style(slots=1), pin_budget=10_000)
async def test_a_node_does_not_answer_with_the_save_before_from_its_pin(sim):
    job = await sim.started(2, saves=1)
    job.pods[0].freeze()
    await job.trainer.save()
    await asyncio.sleep(4)
    await job.trainer.save()
    job.pods[0].thaw()
    await sim.check_restore(job.trainer.last)


async def _goes_on_with_fewer_nodes(sim):
    await (await sim.started(2, saves=1)).drain()
    job = await sim.started(1, saves=1)
    await sim.check_restore(job.trainer.last)


test_one_node_goes_on_in_the_directory_of_two = simulated(Style(slots=1))(_goes_on_with_fewer_nodes)
test_one_node_does_not_commit_anothers_old_shard = simulated(Style("marker", slots=1))(_goes_on_with_fewer_nodes)


@simulated(Style("marker", clashes=True, pace=0.1))
async def test_a_file_with_no_structure_that_was_seen_half_written_is_no_second_save(sim):
    job = await sim.started(2)
    await job.trainer.save(stalling_after=("step-1/shard-rank1.bin", 0.5))
    await sim.check_restore(job.trainer.last)


@simulated(Style("marker", slots=1, repeats_itself=True))
async def test_a_file_that_was_taken_for_loose_is_not_sent_over_its_published_checkpoint(sim):
    job = await sim.started()
    volume, path = job.machines[0].volume, "last/shard-rank0.bin"
    data = job.trainer._plan(1).files[0, path]
    volume.make_dirs(f"{RUN}/last")
    volume.store(f"{RUN}/{path}", data[:10])
    await sim.until(lambda: path in sim.bucket.objects, "the loose file")
    resent = Trap("put", path, lambda request: "held" if "loose" in request.args[-1].values() else None, times=1000)
    sim.network.traps.append(resent)
    volume.store(f"{RUN}/{path}", data[:20])
    await sim.caught(resent)
    sim.event_delay = None
    save = await job.trainer.save()
    await sim.until(lambda: save.is_shown_by(sim.bucket.data), "the mirrored keys")
    sim.network.calm()
    await asyncio.sleep(20)
    assert save.is_shown_by(sim.bucket.data)


@simulated(Style(slots=1))
async def test_a_name_that_is_half_rewritten_before_the_first_commit_does_not_pass_for_a_copy(sim):
    first = await sim.started()
    sim.hold("put", POINTER, times=1000)
    await first.trainer.save()
    await asyncio.sleep(1)
    first.machines[0].volume.store(f"{RUN}/last/__0_0.distcp", first.trainer._plan(2).files[0, "last/__0_0.distcp"])
    first.kill()
    sim.network.calm()
    job = await sim.started(first.machines, saves=1)
    assert job.resumed_from is None


@simulated(Style("file", slots=1, replaces="delete first"))
async def test_a_watcher_that_starts_just_after_the_only_checkpoint_was_deleted_waits_for_its_rewrite(sim):
    job = await sim.started(saves=1)
    job.machines[0].volume.remove(f"{RUN}/last.safetensors")
    job.pods[0].process.kill()
    await asyncio.sleep(1.5)
    await sim.check_restore(await job.trainer.save())


@simulated(Style("file", slots=1))
async def test_a_watcher_waits_for_a_rewrite_as_long_as_its_temporary_file_grows(sim):
    job = await sim.started(saves=1)
    volume = job.machines[0].volume
    volume.remove(f"{RUN}/last.safetensors")
    await job.drain()
    watcher = job.pods[0].start("watch")
    for _ in range(10):
        volume.append(f"{RUN}/last.safetensors.tmp", b"more")
        await asyncio.sleep(1)
    assert watcher.is_alive
    assert await watcher.exited == 4


@simulated(Style("file", slots=1))
async def test_a_name_that_was_rewritten_under_a_clock_that_is_behind_is_no_wipe(sim):
    await (await sim.started(saves=1)).drain()
    job = await sim.started(sim.machines(skew=-600))
    job.pods[0].freeze()
    await job.trainer.save()
    job.pods[0].process.kill()
    job.thaw()
    await sim.check_restore(job.trainer.last)


@simulated(Style("file", slots=1))
async def test_an_older_save_that_was_put_back_is_no_rewrite(sim):
    first, path = await sim.started(saves=1), f"{RUN}/last.safetensors"
    old = copy(first.machines[0].volume.get(path))
    await sim.committed(await first.trainer.save())
    await first.drain()
    job = await sim.started()
    await job.drain()
    job.machines[0].volume.store(path, old.data)
    job.machines[0].volume.set_attributes(path, old.mode, old.mtime_ns)
    assert await job.pods[0].start("watch").exited == 4


@simulated(Style("marker", slots=1))
async def test_a_second_resume_moves_aside_the_shard_of_a_node_that_has_left(sim):
    await (await sim.started(3, saves=1)).drain()
    smaller = await sim.started(2, saves=1)
    await smaller.drain()
    job = await sim.started(smaller.machines, saves=1)
    await sim.check_restore(job.trainer.last)


@simulated(Style("marker", slots=1))
async def test_a_newer_save_on_a_kept_disk_is_resumed_without_the_shard_of_a_node_that_has_left(sim):
    await (await sim.started(2, saves=1)).drain()
    alone = await sim.started()
    await alone.drain()
    save = await alone.trainer.save()
    job = await sim.started(alone.machines)
    assert job.resumed_from is save
    await sim.check_restore(save)


@simulated(Style("marker", clashes=True, pace=0.2))
async def test_a_restored_save_from_a_clock_that_was_ahead_does_not_end_the_save_under_way(sim):
    await (await sim.started(2, saves=1)).drain()
    job = await sim.started(sim.machines(2, skew=-600), saves=3)
    await sim.check_restore(job.trainer.last)


@simulated(Style("marker", slots=1, links=True, replaces="delete first"), poll=1.0)
async def test_a_link_is_not_mirrored_while_its_name_has_only_been_seen_between_two_saves(sim):
    job = await sim.started()
    job.pods[0].freeze()
    await job.trainer.save()
    save = await job.trainer.save(stalling_after=("last/shard-rank0.bin", 10), meanwhile=job.thaw)
    await sim.check_restore(save)


@simulated(Style("marker", slots=1))
async def test_a_node_does_not_answer_a_committed_call_with_its_next_save(sim):
    job = await sim.started(2)
    call = Trap("put", "*/offers/*", lambda request: None, times=1000)
    sim.network.traps.append(call)
    await sim.committed(await job.trainer.save())
    await asyncio.sleep(1)
    job.pods[0].freeze()
    await job.trainer.save()
    sim.network.land_unheard(next(request for request in call.caught if json.loads(request.args[0])["call"]))
    await asyncio.sleep(5)
    assert not sim.bucket.list(".ckptsync/group/answers/")


@simulated(Style("marker", slots=1))
async def test_other_bytes_at_a_files_home_do_not_pass_for_its_copy(sim):
    job, path = await sim.started(2, saves=1), "last/shard-rank1.bin"
    label = replace(Label.of(sim.bucket.stat(path).metadata), mtime_ns=1)
    sim.bucket.put(f".ckptsync/data/{label.save}/1/{path}", b"a later save's", Expect.ABSENT, label.metadata())
    save = await job.trainer.save()
    await sim.until(lambda: save.is_shown_by(sim.bucket.data), "the mirrored keys")


async def _saves_a_pruned_name_again_under_a_clock_that_is_behind(sim, nodes):
    await (await sim.started(nodes, saves=4)).drain()
    job = await sim.started(sim.machines(nodes, skew=-600), rollback=2)
    await sim.check_restore(await job.trainer.save())


@simulated(keep_every=2)
async def test_a_new_save_under_a_clock_that_is_behind_is_not_the_pruned_one_of_its_name(sim):
    await _saves_a_pruned_name_again_under_a_clock_that_is_behind(sim, 1)


@simulated(keep_every=2)
async def test_nor_is_another_nodes_part_of_it(sim):
    await _saves_a_pruned_name_again_under_a_clock_that_is_behind(sim, 2)


@simulated(join_timeout=20.0)
async def test_watchers_that_still_ask_to_join_do_not_keep_a_new_group_from_resuming(sim):
    stale = sim.job(6, first=None)
    stale.pods[0].freeze()
    await stale.start()
    await asyncio.sleep(0.5)
    await asyncio.wait_for(sim.started(6), 10)


@simulated(Style(slots=1, links=True))
async def test_a_trainer_pointer_that_is_pruned_while_it_is_read_is_not_damaged(sim):
    job = await sim.started(saves=1)
    sim.hold("get", f"*/{sim.oracle.pointer['checkpoint']['id']}/pointers/*", sender=job.pods[0], times=1000)
    await job.drain()
    await job.trainer.save()
    watcher = job.pods[0].start("watch")
    await sim.committed(job.trainer.last)
    sim.oracle.rules["keep_last"] = 1
    await sim.aside("prune", keep_last=1).exited
    sim.network.calm()
    await sim.until(lambda: job.trainer.last.is_shown_by(sim.bucket.data), "the mirrored keys")
    assert watcher.is_alive


@simulated(Style(slots=1, replaces="delete first"))
async def test_a_node_that_restarts_after_choosing_its_files_does_not_choose_the_next_save(sim):
    job = await sim.started(2)
    shard = sim.hold("put", "last/__1_0.distcp", then=job.pods[1].freeze)
    await job.trainer.save()
    await sim.caught(shard)
    await asyncio.sleep(1)
    job.pods[1].process.kill()
    save = await job.trainer.save()
    job.thaw()
    await sim.check_restore(save)


@simulated(Style("marker", slots=2, clashes=True))
async def test_one_node_that_resumes_twice_does_not_commit_the_save_of_two_as_its_own(sim):
    await (await sim.started(2, saves=1)).drain()
    alone = await sim.started(saves=1)
    await alone.drain()
    await (await sim.started(alone.machines)).drain()
    assert sim.oracle.commits == 2


@simulated(Style("marker", slots=1, pace=0.002))
async def test_the_last_epochs_clock_does_not_narrow_an_offers_window(sim):
    first = await sim.started(2, saves=1)
    await first.drain()
    job = await sim.started(2)
    behind = job.machines[0].now() - sim.oracle.pointer["checkpoint"]["finished_ns"] / 1e9
    for machine, more in zip(job.machines, (-0.01, 0.2), strict=True):
        machine.volume.now = lambda now=machine.now, more=more: now() - behind - more
    await sim.check_restore(await job.trainer.save())


@simulated(Style("tracker"))
async def test_a_tracker_that_is_rewritten_while_it_is_read_is_not_mirrored(sim):
    job = await sim.started(saves=1)
    volume, path = job.machines[0].volume, f"{RUN}/{TRACKER}"

    def open_too_late(name, real=job.pods[0].process.runtime.disk.open):
        if name == path and volume.get(path).data == b"2":
            volume.store(path, b"20")
        return real(name)

    job.pods[0].process.runtime.disk.open = open_too_late
    volume.store(path, b"2")
    await job.drain()
    assert sim.bucket.data(TRACKER) == b"1"


@simulated(Style("tracker"))
async def test_prune_spares_what_the_mirrors_tracker_still_names(sim):
    job = await sim.started(saves=1)
    await sim.committed(await job.trainer.save())
    await sim.until(lambda: sim.bucket.data(TRACKER) == b"2", "the tracker")
    sim.hold("put", TRACKER, times=1000)
    await sim.committed(await job.trainer.save())
    sim.oracle.rules["keep_last"] = 1
    assert await sim.aside("prune", keep_last=1).exited == 0
    assert sorted(save.step for save in sim.oracle.listed.values()) == [2, 3]


@simulated(Style("marker", slots=1))
async def test_a_shard_that_was_mirrored_as_loose_does_not_come_back_into_a_later_save(sim):
    first = await sim.started(2)
    first.machines[1].volume.make_dirs(f"{RUN}/last")
    first.machines[1].volume.store(f"{RUN}/last/shard-rank1.bin", b"begun")
    await sim.until(lambda: "_nodes/1/last/shard-rank1.bin" in sim.bucket.objects, "the loose file")
    first.kill()
    await (await sim.started(saves=1)).drain()
    await sim.started(2)


@simulated(Style())
async def test_a_replaced_jobs_save_of_a_pruned_step_does_not_become_the_latest(sim):
    replaced = await sim.started()
    replaced.pods[0].freeze()
    await replaced.trainer.save()
    replaced.kill()
    job = await sim.started(saves=2)
    await job.drain()
    sim.oracle.rules["keep_last"] = 1
    assert await sim.aside("prune", keep_last=1).exited == 0
    await (await sim.started(replaced.machines)).drain()
    await sim.check_restore(job.trainer.last)


@simulated(Style("tracker"))
async def test_a_tracker_that_is_emptied_between_its_opening_and_its_reading_is_not_mirrored(sim):
    job = await sim.started(saves=1)
    volume, path, disk = job.machines[0].volume, f"{RUN}/{TRACKER}", job.pods[0].process.runtime.disk

    class Emptied(io.BytesIO):
        def read(self, size):
            volume.store(path, b"3")
            return b""

    disk.open = lambda name, real=disk.open: (
        Emptied(b"2") if (name, volume.get(path).data) == (path, b"2") else real(name)
    )
    volume.store(path, b"2")
    await job.drain()
    assert sim.bucket.data(TRACKER) == b"1"


@simulated(Style(slots=1), pin_budget=1)  # With a copy for a pin, node 0 would have no attempt to clear away.
async def test_a_part_that_lands_while_node_0_clears_its_attempt_away_is_cleared_too(sim):
    job = await sim.started(2, saves=1)
    shard = sim.hold("put", ".ckptsync/data/*/__1_0.distcp", then=job.pods[1].freeze)
    await job.trainer.save()
    await sim.caught(shard)
    tidying = sim.hold("delete", ".ckptsync/group/answers/*/1.note", then=job.pods[0].freeze)
    job.machines[0].volume.store(f"{RUN}/last/__0_0.distcp", b"")
    await sim.caught(tidying)
    sim.release(shard)
    job.pods[1].thaw()
    await asyncio.sleep(5)
    sim.release(tidying)
    job.thaw()
    await sim.committed(await job.trainer.save())
    await job.drain()
    assert shard.caught[0].key not in sim.bucket.objects


@simulated(Style(slots=1, replaces="by rename"))
async def test_a_new_marker_with_the_old_ones_size_and_mtime_holds_up_only_that_save(sim):
    job = await sim.started(saves=1)
    first, volume, marker = job.trainer.last, job.machines[0].volume, f"{RUN}/last/.metadata"
    mtime_ns = volume.get(marker).mtime_ns
    job.pods[0].freeze()
    await job.trainer.save()
    volume.get(marker).mtime_ns = mtime_ns
    job.thaw()
    await asyncio.sleep(20)
    await sim.check_restore(first)
    await sim.check_restore(await job.trainer.save())


@simulated(Style(replaces="delete first"))
async def test_a_sync_that_finds_the_only_step_deleted_for_a_rewrite_refuses_and_the_next_one_works(sim):
    job = await sim.started(saves=1)
    first, pod = job.trainer.last, job.pods[0]
    await job.drain()
    pod.machine.volume.remove(f"{RUN}/{first.path}")
    assert await pod.start("sync").exited == 4
    await sim.check_restore(first)
    job.trainer.step = 0
    job.trainer.restart()
    again = await job.trainer.save()
    assert await pod.start("sync").exited == 0
    await sim.check_restore(again)


@simulated(Style("tracker"))
async def test_the_first_save_after_a_groups_resume_waits_for_the_tracker(sim):
    (await sim.started(2, saves=2)).kill()
    job = await sim.started(2)
    before = job.trainer.last
    job.trainer.stalled.add(1)
    saving = sim.spawn(job.trainer.save())
    await asyncio.sleep(1)
    job.machines[1].volume.make_dirs(f"{RUN}/iter_0000003/mp_rank_01")
    job.machines[1].volume.store(f"{RUN}/iter_0000003/mp_rank_01/model_optim_rng.pt", bytes(300))
    await asyncio.sleep(10)
    assert sim.oracle.latest is before
    job.trainer.stalled.clear()
    await sim.committed(await saving)


@simulated()
async def test_a_group_that_never_formed_resumes_alike_from_what_its_disks_hold(sim):
    first = sim.job(2, first=None)
    assert await first.start()
    await asyncio.sleep(0.3)
    first.pods[1].freeze()
    save = await first.trainer.save()
    first.kill()
    assert sim.bucket.data(POINTER) is None
    assert (await sim.started(first.machines)).resumed_from is save


@simulated(keep_last=1)
async def test_a_directory_that_still_has_a_pruned_checkpoint_was_not_wiped(sim):
    job = await sim.started(saves=2)
    await job.drain()
    job.machines[0].volume.remove(f"{RUN}/step-2")
    assert await job.pods[0].start("sync").exited == 0
    await sim.check_restore(job.trainer.last)


@simulated()
async def test_a_return_to_an_abandoned_branch_leaves_the_other_branchs_higher_steps_behind(sim):
    await (await sim.started(saves=4)).drain()
    await (branch := await sim.started(rollback=1, saves=1)).drain()
    await (other := await sim.started(rollback=4)).drain()
    job = await sim.started(other.machines, rollback=2)
    assert job.resumed_from is branch.trainer.last
    await sim.check_restore(await job.trainer.save())


@simulated(Style(slots=1, exports=True), node_timeout=5.0)
async def test_a_group_that_has_stored_only_an_export_does_not_resume_from_node_0s_part(sim):
    first = await sim.started(2)
    first.pods[1].freeze()
    await first.trainer.save()
    first.machines[1].volume.remove(f"{RUN}/last")
    first.thaw()
    await sim.until(lambda: sim.oracle.latest, "the export")
    first.kill()
    assert (await sim.started(first.machines)).resumed_from is None


@simulated()
async def test_clearing_the_other_nodes_answers_leaves_node_0s_note_for_its_own_files(sim):
    job = await sim.started(2, saves=1)
    own, answer = ".ckptsync/notes/1-0a", ".ckptsync/group/answers/1-0a/1.note"
    for key, shard in ((own, "step-9/__0_0.distcp"), (answer, "step-9/__1_0.distcp")):
        note = PendingWork(id="1-0a", save=PendingSave(path="step-9", series="other-*", step=9, plain_keys=(shard,)))
        sim.bucket.put(key, note.encode(), Expect.ANYTHING, {})
        sim.bucket.put(shard, b"w", Expect.ANYTHING, Label("checkpoint", save="1-0a").metadata())
    await job.trainer.save()
    await sim.until(lambda: answer not in sim.bucket.objects, "the answers to be cleared")
    job.kill()
    await (await sim.started(2, saves=1)).drain()
    assert not sim.bucket.list("step-9/")


def test_a_scan_in_the_middle_of_a_rotation_does_not_shrink_the_pin_budget():
    footprint = Footprint()
    assert [footprint.passing(size, 100) for size in (200, 100, 200, 190, 100)] == [0, 0, 100, 90, 0]
    # A trainer that has come to keep two is at rest with two.
    assert [footprint.passing(size, 100) for size in (200, 300, 200, 300)] == [100, 0, 0, 100]


@simulated(Style("tracker"))
async def test_the_tracker_of_a_save_after_the_clock_was_set_back_is_the_one_restored(sim):
    job = await sim.started(saves=1)
    job.machines[0].step_clock(-3600)
    await sim.committed(await job.trainer.save())
    await job.drain()
    assert (await sim.started()).machines[0].volume.files()[TRACKER] == b"2"


@simulated(Style(slots=2))
async def test_names_that_were_saved_with_no_watcher_after_the_clock_was_set_back_keep_their_order(sim):
    job = await sim.started(saves=1)
    await job.drain()
    job.machines[0].step_clock(-3600)
    job.trainer.step = 2
    await job.trainer.save()
    await job.trainer.save()
    assert await job.pods[0].start("sync").exited == 0
    await sim.check_restore(job.trainer.last)


@simulated(Style(logs=True))
async def test_a_log_is_still_sent_after_the_clock_was_set_back(sim):
    job = await sim.started(saves=1)
    job.machines[0].step_clock(-3600)
    await job.trainer.save()
    await sim.until(lambda: sim.bucket.data(LOG) == job.machines[0].volume.files()[LOG], "the log")


@simulated()
async def test_nodes_that_share_a_disk_all_resume_from_a_save_there_that_was_never_stored(sim):
    sim.is_shared = True
    first = await sim.started(2, saves=1)
    first.pods[0].freeze()
    save = await first.trainer.save()
    first.kill()
    assert (await sim.started(first.machines)).resumed_from is save


@simulated(Style(slots=2))
async def test_a_save_that_is_seen_after_another_follows_it_though_the_clock_was_set_back_a_little(sim):
    job = await sim.started(saves=1)
    job.machines[0].step_clock(-30)
    await sim.committed(await job.trainer.save(), seconds=10)


@simulated()
async def test_a_group_with_nothing_stored_resumes_from_node_0s_save_and_not_from_a_later_part(sim):
    original, machines = sim.job(2), sim.machines(2)
    trainer = Trainer(original, sim.style, sim.oracle, sim.rng)
    whole, _ = await trainer.save(), await trainer.save()
    for source, machine in zip(original.machines, machines, strict=True):
        await sim.copy(source.volume, machine.volume, sorted)
    machines[0].volume.remove(f"{RUN}/step-2")
    assert (await sim.started(machines)).resumed_from is whole
    assert not any(path.startswith("step-2/") for path in machines[1].volume.files())


@simulated(Style("dcp", slots=1, replaces="by rename"))
async def test_another_nodes_shard_is_not_stored_as_ours_after_a_touch(sim):
    await (await sim.started(2, saves=1)).drain()
    job = await sim.started(2)
    for machine in job.machines:
        await sim.touch(machine.volume)
    await asyncio.sleep(10)
    await sim.committed(await job.trainer.save())
    await sim.check_restore(job.trainer.last)


@simulated()
async def test_scans_go_on_when_the_clock_is_set_back_between_two(sim):
    job = await sim.started(saves=1)
    writer = job.pods[0].process.writer
    writer.rescan.set()
    await asyncio.sleep(0.01)
    job.machines[0].step_clock(-3600)
    job.pods[0].process.prompt = lambda delay: None
    await sim.committed(await job.trainer.save(), seconds=30)


@simulated(Style("dcp", slots=1, replaces="by rename"))
async def test_a_save_with_another_nodes_old_shard_in_it_is_not_safe(sim):
    await _save_with_another_nodes_old_shard(sim, "blake3")


@simulated(Style("dcp", slots=1, replaces="by rename"))
async def test_nor_is_it_just_after_the_hash_has_changed(sim):
    await _save_with_another_nodes_old_shard(sim, "sha256")


async def _save_with_another_nodes_old_shard(sim, first_hash):
    sim.settings["hash"] = first_hash
    await (await sim.started(2, saves=1)).drain()
    del sim.settings["hash"]
    job = await sim.started(2)
    stored = sim.oracle.latest
    volume = job.machines[0].volume
    volume.remove(next(path for path in volume.inodes if path.endswith("/borrowed.json")))
    await sim.touch(volume)
    await asyncio.sleep(10)
    await job.trainer.save()
    await asyncio.sleep(10)
    await job.drain()
    assert "of the save before" in str(job.pods[0].process.verdict.lines)
    assert sim.oracle.latest.is_same(stored)


@simulated()
async def test_a_resume_does_not_wait_for_a_clock_that_was_set_back(sim):
    (await sim.started(saves=1)).kill()
    job = sim.job()
    sim.loop.call_later(1, job.machines[0].step_clock, -3600)
    assert await asyncio.wait_for(job.start(), 60)


@simulated()
async def test_a_touch_does_not_take_latest_back_in_a_group_that_has_shrunk(sim):
    await (await sim.started(3, saves=1)).drain()
    job = await sim.started(2, saves=1)
    await asyncio.sleep(5)
    for machine in job.machines:
        await sim.touch(machine.volume)
    await asyncio.sleep(20)
    await sim.check_restore(job.trainer.last)


@simulated(Style("tracker"))
async def test_a_tracker_that_was_left_empty_does_not_hide_its_next_writing(sim):
    job = await sim.started(saves=2)
    await asyncio.sleep(5)
    await job.trainer.save()
    job.machines[0].volume.store(f"{RUN}/{TRACKER}", b"")
    await asyncio.sleep(5)
    job.trainer.step -= 1
    job.trainer._lives += 1
    await sim.committed(await job.trainer.save())


@simulated(Style("tracker"))
async def test_a_save_whose_tracker_was_left_empty_does_not_come_back_with_the_last_saves(sim):
    job = await sim.started(saves=3)
    volume, store = job.machines[0].volume, job.machines[0].volume.append
    volume.append = lambda path, data: None if path.endswith(TRACKER) else store(path, data)
    await asyncio.sleep(5)
    await sim.committed(await job.trainer.save())
    job.kill()
    again = await sim.started()
    assert again.machines[0].volume.files()[TRACKER] == b"4"


@simulated(Style("tracker"))
async def test_a_tracker_that_trails_the_saves_does_not_come_back_naming_the_one_before(sim):
    """As Ray's does, which another process writes."""
    job = await sim.started(saves=1)
    volume = job.machines[0].volume
    for step in (2, 3):
        await job.trainer._write(save := job.trainer._plan(step))
    for step in (b"2", b"3"):
        await asyncio.sleep(0.15)
        volume.store(f"{RUN}/{TRACKER}", step)
    await sim.committed(save)
    await asyncio.sleep(1)
    job.kill()
    again = await sim.started()
    assert again.machines[0].volume.files()[TRACKER] == b"3"


@simulated(Style("marker", slots=1))
async def test_a_marker_with_its_old_bytes_shows_when_two_disks_have_become_one(sim):
    await (await sim.started(2, saves=1)).drain()
    sim.is_shared = True
    job = await sim.started(2)
    await sim.check_restore(await job.trainer.save())


@simulated(Style("file"), pin_budget=1)
async def test_a_touch_after_a_rollback_does_not_take_latest_back(sim):
    await (await sim.started(saves=2)).drain()
    job = await sim.started(rollback=1)
    job.pods[0].freeze()
    await job.trainer.save()
    await asyncio.sleep(3)
    newest = await job.trainer.save()
    older = sim.hold("put", ".ckptsync/data/2-*/step-2.safetensors", times=1000)
    job.pods[0].thaw()
    await sim.committed(newest)
    await sim.caught(older)
    await asyncio.sleep(3)
    await sim.touch(job.machines[0].volume)
    sim.network.traps.remove(older)
    await sim.until(lambda: len(sim.oracle.listed) == 4, "the older save")
    await sim.check_restore(newest)


@simulated(Style(slots=1, replaces="by rename"))
async def test_an_upload_is_cleared_whose_save_was_begun_again_before_the_watcher_was_back(sim):
    job = await sim.started(saves=1)
    pod = job.pods[0]
    manifest = sim.hold("put", ".ckptsync/manifests/*", then=pod.freeze)
    await job.trainer.save()
    await sim.caught(manifest)
    pod.machine.volume.store(f"{RUN}/last/__0_0.distcp.tmp", b"")
    pod.process.kill()
    pod.thaw()
    await asyncio.sleep(3)
    await sim.check_restore(await job.trainer.save())
    await job.drain()
    stored = {key.split("/")[2] for key in sim.bucket.objects if key.startswith(".ckptsync/data/")}
    assert stored == sim.oracle.listed.keys()


async def _stages_its_saves(sim, is_missed_by_a_walk):
    job = await sim.started()
    volume = job.machines[0].volume
    for step in (1, 2, 3):
        files = {name: torch_zip((name, step)) for name in ("model.pt", "optimizer.pt")}
        volume.make_dirs(f"{RUN}/staging")
        for name, data in files.items():
            volume.store(f"{RUN}/staging/{name}", data)
            await asyncio.sleep(1)
        volume.remove(f"{RUN}/last")
        if is_missed_by_a_walk:
            volume.rename(f"{RUN}/staging", "/scratch/between")
            await asyncio.sleep(0.5)
        volume.rename("/scratch/between" if is_missed_by_a_walk else f"{RUN}/staging", f"{RUN}/last")
        sim.oracle.finished(save := Save("last", step, job, {(0, f"last/{name}"): files[name] for name in files}))
        await sim.committed(save)
        await asyncio.sleep(60)
    return sum(job.pods[0].process.progress.skipped.values())


@simulated(settle=10.0)
async def test_a_save_that_is_staged_under_a_name_of_its_own_becomes_the_latest(sim):
    assert await _stages_its_saves(sim, is_missed_by_a_walk=False) == 0


@simulated(settle=10.0)
async def test_a_staged_save_becomes_the_latest_though_a_walk_finds_neither_name(sim):
    await _stages_its_saves(sim, is_missed_by_a_walk=True)
