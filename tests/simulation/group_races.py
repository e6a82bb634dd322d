"""The races between the nodes of a group."""

import asyncio
from unittest import mock

from ckptsync.nodes import node_0
from ckptsync.stores.base import NotFound
from tests.simulation import guards
from tests.simulation.disk import RUN
from tests.simulation.loop import require
from tests.simulation.races import race
from tests.simulation.store import Trap
from tests.simulation.trainer import Style, Trainer

_ANSWERS = ".ckptsync/group/answers/"


@race(guards.files_are_only_ever_created, "P2: step-1/random_state.bin .* lost", Style("marker", clashes=True))
async def two_nodes_upload_one_path_with_different_bytes(sim):
    # As in a checkpoint with more files than node 0's call can name.
    with mock.patch.object(node_0, "_MOST_TAKEN", 0):
        job = await sim.started(2, saves=1)
    await sim.check_restore(job.trainer.last)


@race(guards.node_0_checks_parts_against_retired_names, "P2: step-1/__1_0.distcp .* lost")
async def a_node_takes_a_plain_name_that_was_retired_after_the_call(sim):
    old = await sim.started(2)
    sim.hold("put", ".ckptsync/notes/*", sender=old.pods[0], times=1000)
    part = sim.hold("put", f"{_ANSWERS}*.part", then=old.kill)
    await old.trainer.save()
    await sim.caught(part)

    # The next node 0 finds those leftovers only once it has called for a save of the same name.
    listing = sim.hold("list", _ANSWERS, times=1000)
    job = await sim.started(2)
    job.pods[1].freeze()
    save = await job.trainer.save()
    await sim.until(lambda: "step-1/__0_0.distcp" in sim.bucket.objects, "node 0's shard")
    delete = sim.hold("delete", "step-1/__1_0.distcp")
    sim.release(listing)
    await sim.until(lambda: "step-1/__1_0.distcp" not in sim.bucket.objects, "the resent delete")
    job.pods[1].thaw()
    await sim.committed(save)
    sim.release(delete)
    await sim.check_restore(save)


@race(guards.an_offer_has_a_time_window, "P1: last is committed", Style(slots=1))
async def node_1_has_already_written_the_next_save_of_a_name(sim):
    job = await sim.started(2, saves=1)
    job.pods[1].freeze()
    await job.trainer.save()
    await asyncio.sleep(5)
    job.trainer.stalled.add(0)
    saving = sim.spawn(job.trainer.save())
    await asyncio.sleep(2)
    job.pods[1].thaw()
    await asyncio.sleep(5)
    job.trainer.stalled.clear()
    await sim.check_restore(await saving)


@race(guards.parts_were_on_disk_together, "P1: last is committed", Style("marker", slots=1))
async def a_call_stays_open_while_the_name_is_saved_again(sim):
    job = await sim.started(2)
    job.pods[1].freeze()
    await job.trainer.save()
    await asyncio.sleep(3)
    await job.trainer.save()
    job.pods[1].thaw()
    await sim.check_restore(job.trainer.last)


@race(guards.a_node_scans_again_after_the_call, "P1: step-2 is committed", Style(replaces="by rename"), poll=60)
async def the_trainer_restarts_in_its_pods_and_writes_a_checkpoint_again(sim):
    job = await sim.started(2, saves=1)
    job.trainer.stalled.add(0)
    first_try = sim.spawn(job.trainer.save())
    await asyncio.sleep(6)
    first_try.cancel()
    job.trainer.restart()
    job.trainer.stalled.clear()
    job.machines[1].volume.on_change = lambda: None  # Events can be lost.
    job.pods[1].freeze()
    await job.trainer.save()
    await asyncio.sleep(2)
    job.pods[1].thaw()
    await sim.check_restore(job.trainer.last)


@race(guards.no_files_needs_a_file_list, "P1: step-1 is committed", Style("marker", marker_waits=False))
async def node_1_is_called_before_it_has_begun_to_write(sim):
    job = await sim.started(2)
    job.trainer.stalled.add(1)
    saving = sim.spawn(job.trainer.save())
    await asyncio.sleep(10)
    job.trainer.stalled.clear()
    await sim.check_restore(await saving)


@race(guards.parts_are_checked_against_the_file_list, "P1: step-1 is committed")
async def node_1_has_lost_its_files_when_it_is_called(sim):
    job = await sim.started(2)
    job.pods[1].freeze()
    await job.trainer.save()
    job.machines[1].volume.remove(f"{RUN}/step-1")
    job.pods[1].thaw()
    await asyncio.sleep(10)
    await sim.check_restore(await job.trainer.save())


@race(guards.nodes_resume_the_epochs_base, "P1: the restored step-2", Style(only_node_0=True))
async def latest_moves_before_node_1_has_ended_its_resume(sim):
    await (await sim.started(2, saves=1)).drain()
    job = sim.job(2)
    sim.network.traps.append(Trap("put", ".ckptsync/group/offers/2", lambda request: job.pods[1].freeze()))
    starting = sim.spawn(job.start())
    await sim.until(lambda: job.pods[0].process and job.pods[0].process.is_writer, "node 0")
    early = Trainer(job, sim.style, sim.oracle, sim.rng)
    early.step = 1
    await sim.committed(await early.save())
    job.machines[0].volume.remove(f"{RUN}/step-2")
    job.pods[1].thaw()
    require(await starting and job.resumed_from.step == 1, "the group does not resume its base")


@race(guards.no_node_falls_back_alone, "P1: the nodes resume from different saves")
async def only_node_1_cannot_read_the_base(sim):
    def missing(request):
        raise NotFound(request.key)

    await (await sim.started(2, saves=2)).drain()
    job = sim.job(2)
    sim.expects_damage = True
    job.machines[0].rollbacks.add(1)
    sim.network.traps.append(Trap("get", "*step-2/__1_0.distcp", missing, job.pods[1], times=1000))
    require(await job.start() and job.resumed_from.step == 1, "the group does not fall back")


@race(guards.a_draining_node_stays, "P7: node 1 has exited 0")
async def node_1_is_stopped_before_the_call_arrives(sim):
    job = await sim.started(2, saves=1)
    job.pods[0].freeze()
    save = await job.trainer.save()
    await asyncio.sleep(3)
    job.is_over = True
    job.pods[1].process.stop()
    sim.loop.call_later(10, job.pods[0].thaw)
    code = await job.pods[1].process.exited
    require(sim.oracle.latest is save, f"P7: node 1 has exited {code}, and {save} is not stored")


@race(guards.only_node_0_reads_parts, "parts are read")
async def a_large_group_commits(sim):
    job = await sim.started(12)
    reads = Trap("get", f"{_ANSWERS}*.part", lambda request: None, times=1000)
    sim.network.traps.append(reads)
    await sim.committed(await job.trainer.save())
    require(len(reads.caught) == 11, f"11 parts are read {len(reads.caught)} times")
