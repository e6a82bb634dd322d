"""Clears away the other nodes' answers, and what they stored for saves that will never commit. Only node 0 deletes."""

from collections import defaultdict
from collections.abc import Callable, Container

from ckptsync.base.tasks import each
from ckptsync.format import keys
from ckptsync.history.pending_work import Note
from ckptsync.history.pointer_store import Ledger
from ckptsync.nodes.joining import WIDTH
from ckptsync.retention import pruning


async def clear_answers(ledger: Ledger, under_way: Callable[[], Container[str]]) -> None:
    remote = ledger.remote
    by_save: dict[str, list[str]] = defaultdict(list)
    for item in await remote.list(keys.ANSWERS):
        by_save[item.key.removeprefix(keys.ANSWERS).partition("/")[0]].append(item.key)
    if by_save:
        # If we are fenced, the listing may hold answers to our successor.
        await ledger.refresh()
    for save_id, answers in by_save.items():
        if save_id in under_way():
            continue
        if not ledger.run.has_listed(save_id):
            noted = [key for key in answers if key.endswith(".note")]
            notes = await each(noted, lambda key: remote.load_message(Note, key), WIDTH)
            if doomed := _merged([note for note in notes if note and note.id == save_id]):
                await pruning.retire(ledger, [doomed])
                # Node 0's own note has the same id, and must stay until its own files are gone.
                await pruning.delete_covered(remote, doomed)
        await each(answers, remote.tidy, WIDTH)


def _merged(notes: list[Note]) -> Note | None:
    saves = [note.save for note in notes if note.save]
    if not saves:
        return None
    plain_keys = tuple(dict.fromkeys(key for save in saves for key in save.plain_keys))
    uploads = tuple(dict.fromkeys(key for note in notes for key in note.uploads))
    return notes[0].but(save=saves[0].but(plain_keys=plain_keys), uploads=uploads)
