"""One destination: its client, its pointer, and the way its bytes move. A reader needs nothing else."""

from ckptsync.history.pointer_store import Ledger
from ckptsync.settings import TransferSettings
from ckptsync.transfer.client import Remote
from ckptsync.transfer.link import Link
from ckptsync.transfer.mover import Mover


class Repository:
    def __init__(self, remote: Remote, settings: TransferSettings) -> None:
        self.remote = remote
        self.world = remote.world
        self.progress = remote.progress
        self.ledger = Ledger(remote)
        self.link = Link(settings.connections, settings.bwlimit)
        self.mover = Mover(remote, self.link, "checkpoint")
