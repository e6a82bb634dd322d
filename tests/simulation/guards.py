"""Ways to take one guard out of the product, to show that the simulation notices. Each gives a list of patches."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from ckptsync.base.digests import algorithm_of, digits_of
from ckptsync.detect import rewrite
from ckptsync.detect.completeness import CompletenessCheck
from ckptsync.detect.draft import Draft
from ckptsync.errors import NotOurs
from ckptsync.format import keys
from ckptsync.format.labels import Label
from ckptsync.format.pointer import Pointer
from ckptsync.format.run import Run
from ckptsync.history import heartbeat, ordering
from ckptsync.history.choose import before
from ckptsync.history.pointer_store import History
from ckptsync.history.publish import Publisher
from ckptsync.nodes import node_0, window
from ckptsync.nodes.follower import Follower
from ckptsync.nodes.node_0 import Node0
from ckptsync.resume import takeover
from ckptsync.retention import policy, pruning
from ckptsync.retention.sweep import Sweeper
from ckptsync.sharing.crew import Crew
from ckptsync.sharing.mover import SharingMover
from ckptsync.stores.base import DIGESTS, Body, Expect, Transient
from ckptsync.sync import writer
from ckptsync.sync.mender import Mender
from ckptsync.transfer import jobs, mover
from ckptsync.transfer.client import StoreClient
from ckptsync.upload import attempt, placing, reuse
from ckptsync.upload.admission import Admission
from ckptsync.upload.attempt import Attempt, StartOver
from ckptsync.upload.early.stream import Stream
from ckptsync.upload.footprint import Footprint
from ckptsync.upload.loose_store import LooseStore
from ckptsync.workspace.index import LocalIndex
from ckptsync.workspace.same_bytes import Comparer
from ckptsync.workspace.state import State
from ckptsync.workspace.workspace import Workspace

GUARDS = {}


def guard(patches):
    GUARDS[patches.__name__.replace("_", "-")] = patches
    return patches


@contextmanager
def without(patches):
    with ExitStack() as stack:
        for patch in patches():
            stack.enter_context(patch)
        yield


def _instead(owner, name, replacement):
    return mock.patch.object(owner, name, replacement)


def _around(owner, name, wrapper):
    """`wrapper` is given the real function first."""
    real = getattr(owner, name)
    return _instead(owner, name, lambda *args, **options: wrapper(real, *args, **options))


async def _nothing(*args, **options):
    return None


@guard
def retired_names_get_versioned_keys():
    return [_instead(Run, "is_retired", lambda *_: False)]


@guard
def each_save_has_its_own_versioned_keys():
    """A file is not stored again while its mirrored key holds the same bytes."""

    def holds(seen, hashes):
        return len(hashes) == 1 and seen.metadata.get(DIGESTS[algorithm_of(hashes[0])]) == digits_of(hashes[0])

    async def store_file(real, attempt, path, source):
        hashes, seen = await attempt._repo.mover.hashes(source), await attempt._client.stat(keys.mirrored(path))
        if seen and holds(seen, hashes):
            return keys.mirrored(path), hashes
        return await real(attempt, path, source)

    async def shows(real, publisher, seen, member, entry):
        is_shared = seen and member.took_mirrored_key and holds(seen, member.hashes)
        return is_shared or await real(publisher, seen, member, entry)

    async def sweep_plain_names(sweeper, gone, manifest):
        for member in manifest.files:
            seen = await sweeper._client.stat(member.mirrored_key)
            if seen and Label.of(seen.metadata).save == gone.id:
                await sweeper._client.delete(member.mirrored_key)

    return [
        _instead(Sweeper, "_sweep_mirrored_keys", sweep_plain_names),
        _around(Attempt, "_store_file", store_file),
        _instead(Attempt, "_is_fresh", lambda *_: True),
        _around(Publisher, "_shows", shows),
    ]


@guard
def a_copy_is_conditional_on_its_source():
    def copy(real, client, source, seen, *rest):
        return real(client, source, replace(seen, version=None), *rest)

    return [_around(StoreClient, "copy", copy)]


@guard
def markers_are_published_after_the_commit():
    def store_file(real, attempt, path, source):
        attempt._save = replace(attempt._save, markers=())
        return real(attempt, path, source)

    return [_around(Attempt, "_store_file", store_file)]


@guard
def files_are_only_ever_created():
    def upload(real, source, key, condition, *rest, **options):
        return real(source, key, Expect.ANYTHING, *rest)

    return [_around(attempt, "Upload", upload)]


@guard
def no_pointer_body_comes_twice():
    def but(real, pointer, **changes):
        return real(pointer, **{name: value for name, value in changes.items() if name not in ("seq", "swap")})

    return [_around(Pointer, "but", but)]


@guard
def an_update_is_resent_until_answered():
    """After a time-out the writer reads the pointer, finds no commit, and clears up."""

    async def write(real, client, key, data, condition, *rest):
        if key != keys.POINTER or not client.progress.transfer:
            return await real(client, key, data, condition, *rest)
        try:
            return await client.runtime.request(lambda store: store.put(key, Body.of(data, "md5"), condition, {}))
        except Transient:
            found = await client.read(key, Pointer.size_limit)
            if found.data != data:
                raise StartOver from None
            return found.stat.version

    return [_around(StoreClient, "write", write), _instead(pruning, "retire", _nothing)]


@guard
def a_marker_vouches_only_for_older_files():
    return [
        _instead(Draft, "stale_signal", lambda draft: ""),
        _instead(Draft, "unvouched", lambda draft: []),
        _instead(rewrite, "left_over", lambda *_: []),
    ]


@guard
def a_fenced_watcher_exits():
    async def become_writer(real, repo, workspace, settings, take_over):
        run = await repo.history.refresh()
        return await real(repo, workspace, settings, run.pointer.epoch if run else None)

    return [_around(writer, "become_writer", become_writer)]


@guard
def the_epoch_is_recorded_last():
    return [_around(State, "keep_record", lambda real, state, record: real(state, record.but(resuming=None)))]


@guard
def the_nonce_fences():
    """Only a new epoch does."""

    def check_tenure(real, history):
        history.own_epoch = getattr(history, "own_epoch", None) or (history.nonce and history.found.pointer.epoch)
        if history.own_epoch and history.own_epoch != history.found.pointer.epoch:
            real(history)

    return [_around(History, "_check_tenure", check_tenure)]


@guard
def a_rollback_sets_the_checkpoint():
    """Whoever reads the pointer takes the newest save that it lists for the latest."""

    def decode(real, data, where):
        pointer = real(data, where)
        history = tuple(entry.but(abandoned=False) for entry in pointer.history)
        return pointer.but(history=history, checkpoint=max(history, key=lambda entry: entry.rank, default=None))

    return [_around(Pointer, "decode", decode)]


@guard
def trainer_pointers_are_recorded_with_their_save():
    async def update(real, admission, look):
        for waiting in admission.backlog:
            waiting.pointers = {}
        await real(admission, look)

    return [_around(Admission, "update", update)]


@guard
def added_files_are_loose():
    """A checkpoint is whatever its directory holds."""

    def draft(real, judge, candidate, **options):
        found = real(judge, candidate, **options)
        if found.known and set(candidate.files) - set(found.files):
            return Draft(found.disk, candidate, candidate.files, "finished", "it has grown")
        return found

    def entry_of(real, index, save, scan):
        entry = real(index, save, scan)
        return entry if entry and entry.finished_ns == save.finished_ns else None

    return [_around(CompletenessCheck, "draft", draft), _around(LocalIndex, "entry_of", entry_of)]


@guard
def named_paths_are_never_loose():
    """A committed file that has changed is mirrored like a log."""

    async def scan(real, workspace, **options):
        found = await real(workspace, **options)
        changed = [save for save in found.detected.saves if save.state != "finished"]
        newest_by_name = workspace._repo.history.run.newest_by_name if workspace._repo.history.found else ()
        named = [path for save in changed if save.path in newest_by_name for path in save.files]
        files = [path for path in named if found.scan.nodes[path].kind == "file"]
        return replace(found, detected=replace(found.detected, loose=(*found.detected.loose, *files)))

    async def put(store, path, *_, **__):
        data = store._workspace.runtime.disk.read(f"{store._workspace.root}/{path}")
        await store._client.write(path, data or b"", Expect.ANYTHING)

    return [_around(Workspace, "scan", scan), _instead(LooseStore, "put", put)]


@guard
def a_mirrored_object_is_copied_before_it_is_replaced():
    return [_instead(Publisher, "_preserve", _nothing)]


@guard
def a_file_that_changed_voids_the_try():
    return [_instead(jobs, "_check", lambda *_: None)]


@guard
def a_successor_knocks():
    return [_instead(heartbeat, "knock", _nothing)]


@guard
def early_parts_are_hashed_again():
    async def hand_over(real, stream, source, journal):
        is_of_use = await real(stream, source, journal)
        for number, sent in stream.sent.items():
            journal.sent(stream.key, stream._upload, number, *sent)
        return is_of_use

    return [_around(Stream, "hand_over", hand_over)]


@guard
def a_reused_source_names_the_previous_checkpoint():
    """Any object of the right size under its name is taken for that checkpoint's."""

    def of(metadata):
        return SimpleNamespace(kind=mock.ANY, save=mock.ANY, node=mock.ANY)

    return [_instead(reuse, "Label", SimpleNamespace(of=of))]


@guard
def a_reused_block_is_conditional_on_its_source():
    return [_around(mover, "Span", lambda real, key, seen, *rest: real(key, replace(seen, version=None), *rest))]


@guard
def the_highest_step_is_kept():
    """Retention goes by the order of the saves alone."""

    def last(saves, count, rule):
        return ((entry, rule) for entry in saves[-count:])

    return [_instead(policy, "_highest", lambda saves: ()), _instead(policy, "_last", last)]


@guard
def the_same_bytes_are_no_new_save():
    async def check(*_, **__):
        return []

    return [_instead(Comparer, "check", check), _instead(Attempt, "repeats", check)]


@guard
def steps_decide_where_times_are_in_doubt():
    return [_instead(module, "place", lambda by_time, *_, **__: by_time) for module in (placing, ordering)]


@guard
def a_deleted_object_is_sent_again():
    return [_instead(Mender, "_send_again", _nothing)]


@guard
def a_deleted_pointer_is_put_back():
    async def give_up(*_):
        raise NotOurs("the pointer was deleted")

    return [_instead(History, "_put_back", give_up)]


@guard
def a_save_in_passing_leaves_the_pin_budget_alone():
    return [_instead(Footprint, "passing", lambda *_: 0)]


@guard
def node_0_checks_parts_against_retired_names():
    return [_instead(Attempt, "_may_keep_mirrored_keys", lambda *_: True)]


@guard
def an_offer_has_a_time_window():
    return [_instead(window, "is_too_late", lambda *_: False), _instead(window, "is_too_early", lambda *_: False)]


@guard
def parts_were_on_disk_together():
    return [_instead(Node0, "_pair", _nothing)]


@guard
def a_node_scans_again_after_the_call():
    def answer(real, follower, call):
        follower._admission.fresh_scan = _nothing
        return real(follower, call)

    return [_around(Follower, "_answer", answer)]


@guard
def no_files_needs_a_file_list():
    def has_no_files(real, follower, call):
        return real(follower, call.but(offer=call.offer.but(may_be_without=True)))

    return [_around(Follower, "_has_no_files", has_no_files)]


@guard
def parts_are_checked_against_the_file_list():
    return [_instead(node_0, "lacks", lambda *_: [])]


@guard
def nodes_resume_the_epochs_base():
    return [_instead(takeover, "_base", lambda run: run.latest)]


@guard
def no_node_falls_back_alone():
    async def restore_base(real, *arguments):
        *parts, run, member = arguments
        try:
            return await real(*parts, run, member)
        except takeover._BaseDamaged:
            older = before(run, run.latest)[0]
            plan = await real(*parts, run.rolled_back(older, run.cutoff(older)), member)
            return replace(plan, local_point=older)

    return [_around(takeover, "_restore_base", restore_base)]


@guard
def a_draining_node_stays():
    def drain(real, follower):
        for waiting in follower._admission.backlog:
            follower._admission.done(waiting)
        real(follower)

    return [_around(Follower, "drain", drain)]


@guard
def only_node_0_reads_parts():
    async def upload(real, follower, call, *rest):
        await real(follower, call, *rest)
        for rank in follower._workspace.group.others:
            await follower._client.read(f"{keys.answers(call.id)}{rank}.part", 1 << 20)

    return [_around(Follower, "_upload", upload)]


@guard
def a_helper_sends_only_the_bytes_that_node_0_hashed():
    def put_block(real, self, source, block, expected, *rest):
        return real(self, source, block, None, *rest)

    return [_around(mover.Mover, "put_block", put_block)]


@guard
def node_0_takes_a_share_back():
    return [_instead(Crew, "_take_back", lambda *_: None)]


async def _yes(*args):
    return True


@guard
def node_0_hashes_what_a_helper_fetched():
    return [_instead(SharingMover, "_holds", _yes)]


@guard
def a_lent_file_is_copied_unless_all_have_let_go():
    return [_instead(Crew, "has_let_go", _yes)]
