"""One destination: its client, its pointer, and the way its bytes move. A reader needs nothing else."""

from ckptsync.base.limits import USUAL_CONNECTIONS, most_connections, most_workers
from ckptsync.history.pointer_store import History
from ckptsync.settings import TransferSettings
from ckptsync.transfer.client import StoreClient
from ckptsync.transfer.link import Link
from ckptsync.transfer.mover import Mover


class Repository:
    def __init__(self, client: StoreClient, settings: TransferSettings) -> None:
        self.client = client
        self.runtime = client.runtime
        self.progress = client.progress
        self.history = History(client)
        most = settings.connections or most_connections(client.location.scheme, settings.workers or most_workers())
        self.link = client.link = Link(settings.connections or USUAL_CONNECTIONS, settings.bwlimit, most)
        self.scans = not settings.no_health
        self.algorithm = settings.hash
        self.mover = Mover(client, self.link, "checkpoint")
