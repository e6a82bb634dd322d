"""A bucket in memory with the semantics of S3, and the network that loses, delays and repeats requests to it."""

import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from ckptsync.stores.base import BadChecksum, Conflict, Expect, Listed, NotFound, Stat, Transient, UploadGone


class Object(NamedTuple):
    data: bytes
    stat: Stat


class Bucket:
    """A version names content, not a write: the same bytes have the same version, whatever their metadata."""

    def __init__(self):
        self.objects = {}
        self.uploads = {}
        self.copies_parts = True
        self.on_change = lambda key: None
        self.parts = Counter()
        """Those that became part of an object, by how they got there."""
        self._numbers = itertools.count(1)

    def data(self, key):
        return self.objects[key].data if key in self.objects else None

    def stat(self, key):
        return self.objects[key].stat if key in self.objects else None

    def get(self, key, offset, length):
        if key not in self.objects:
            raise NotFound(key)
        data, stat = self.objects[key]
        return data[offset : offset + length], stat

    def put(self, key, data, condition, metadata):
        found = self.stat(key)
        if condition is not Expect.ANYTHING and condition != (found.version if found else Expect.ABSENT):
            raise Conflict(key)
        version = hashlib.md5(data, usedforsecurity=False).hexdigest()
        self.objects[key] = Object(data, Stat(len(data), version, dict(metadata)))
        self.on_change(key)
        return version

    def copy(self, key, source, seen, condition, metadata):
        return self.put(key, self._source(source, seen), condition, metadata)

    def delete(self, key):
        if self.objects.pop(key, None):
            self.on_change(key)

    def list(self, prefix):
        keys = sorted(key for key in self.objects if key.startswith(prefix))
        return [Listed(key, self.objects[key].stat.size) for key in keys]

    def folders(self, prefix):
        below = (key.removeprefix(prefix) for key in self.objects if key.startswith(prefix))
        return sorted({key.partition("/")[0] for key in below if "/" in key})

    def unfinished_bytes(self, key):
        return sum(len(data) for parts in self.uploads.get(key, {}).values() for data, _ in parts.values())

    def begin(self, key):
        upload = f"upload-{next(self._numbers)}"
        self.uploads.setdefault(key, {})[upload] = {}
        return upload

    def put_part(self, key, upload, number, data, origin):
        self._parts(key, upload)[number] = data, origin
        return hashlib.md5(data, usedforsecurity=False).hexdigest()

    def copy_part(self, key, upload, number, span):
        data = self._source(span.key, span.seen)[span.offset :][: span.length]
        return self.put_part(key, upload, number, data, "reused")

    def complete(self, key, upload, receipts, condition, metadata):
        stored = self._parts(key, upload)
        parts, origins = zip(*(stored.get(number + 1, (b"", None)) for number in range(len(receipts))), strict=True)
        if [hashlib.md5(part, usedforsecurity=False).hexdigest() for part in parts] != list(receipts):
            raise UploadGone(key)
        version = self.put(key, b"".join(parts), condition, metadata)
        del self.uploads[key][upload]
        self.parts.update(origins)
        return version

    def discard(self, key):
        self.uploads.pop(key, None)

    def _source(self, key, seen):
        """A version of None makes the copy unconditional, which only a product without its guard asks for."""
        if key not in self.objects:
            raise NotFound(key)
        if seen.version not in (None, self.stat(key).version):
            raise Conflict(key)
        return self.data(key)

    def _parts(self, key, upload):
        if upload not in self.uploads.get(key, ()):
            raise UploadGone(key)
        return self.uploads[key][upload]


READS = ("stat", "get", "list", "folders", "unfinished_bytes")


class Request(NamedTuple):
    sender: object
    op: str
    key: str
    args: tuple


@dataclass
class Weather:
    """The chance that a request meets each fault."""

    refused: float = 0.0
    reply_lost: float = 0.0
    late: float = 0.0
    """The sender hears of a time-out, and the request lands afterwards."""
    latency: float = 0.02
    longest_delay: float = 20.0


@dataclass
class Trap:
    """Waits for one request. `then` is called as it arrives, and says what becomes of it."""

    op: str
    key: str
    then: object
    sender: object = None
    caught: list = field(default_factory=list)
    times: int = 1

    def matches(self, request):
        is_like = fnmatchcase(request.op, self.op) and fnmatchcase(request.key, self.key)
        return is_like and self.sender in (None, request.sender, request.sender.pod) and len(self.caught) < self.times


class Network:
    def __init__(self, bucket, loop, rng, note):
        self.bucket = bucket
        self.weather = Weather()
        self.cut_off = set()
        """The pods that have no way to the store."""
        self.is_down = False
        self.traps = []
        self.delayed = []
        self.landing = None
        """The request that the bucket is serving, and whether its sender has given up on it."""
        self.requests = Counter()
        self.faults = Counter()
        self.bytes = 0
        self._loop, self._rng, self._trace = loop, rng, note

    def latency(self):
        """One way."""
        return self.weather.latency * (0.25 + self._rng.random() / 2)

    def send(self, request):
        self.requests[request.op] += 1
        fate = self._fate(request)
        if fate is None:
            return self.land(request)
        self.faults[fate] += 1
        self._trace(request.sender.name, request.op, request.key, fate)
        if fate == "reply lost":
            self.land_unheard(request, is_late=False)
        elif fate == "late" and request.op not in READS:
            self.delayed.append(request)
            self._loop.call_later(self.weather.longest_delay * self._rng.random() ** 2, self._land_delayed, request)
        raise Transient(fate)

    def land(self, request, is_late=False):
        self.landing = request, is_late
        self._trace(request.sender.name, request.op, request.key, "lands late" if is_late else "")
        try:
            return getattr(self.bucket, request.op)(request.key, *request.args)
        except (Conflict, NotFound, UploadGone) as error:
            self._trace("store", type(error).__name__)
            raise

    def land_unheard(self, request, is_late=True):
        try:
            self.land(request, is_late)
        except (Conflict, NotFound, UploadGone):
            return

    def calm(self):
        self.weather, self.is_down, self.cut_off, self.traps = Weather(), False, set(), []
        while self.delayed:
            self.land_unheard(self.delayed.pop(0))

    def _land_delayed(self, request):
        if request in self.delayed:
            self.delayed.remove(request)
            self.land_unheard(request)

    def _fate(self, request):
        if self.is_down or request.sender.pod in self.cut_off:
            return "outage"
        for trap in self.traps:
            if trap.matches(request):
                trap.caught.append(request)
                return trap.then(request)
        draw, weather = self._rng.random(), self.weather
        for fate, chance in (("refused", weather.refused), ("reply lost", weather.reply_lost), ("late", weather.late)):
            if (draw := draw - chance) < 0:
                return fate
        return None


class Connection:
    """Stands in for a `Store`."""

    checksum_kind = "md5"

    def __init__(self, network, sender, origin="sent after the write"):
        self._network, self._sender, self._origin = network, sender, origin
        self.copies_parts = network.bucket.copies_parts

    def _send(self, op, key, *args):
        return self._network.send(Request(self._sender, op, key, args))

    def _read(self, body):
        data = body.open().read(body.size)
        if hashlib.md5(data, usedforsecurity=False).digest() != body.checksum:
            raise BadChecksum("the body does not match its checksum")
        self._network.bytes += len(data)
        return data

    def stat(self, key):
        return self._send("stat", key)

    def get(self, key, offset, length):
        data, stat = self._send("get", key, offset, length)
        self._network.bytes += len(data)
        return data, stat

    def stream(self, key, offset, length):
        data = self.get(key, offset, length)[0]
        yield from (data[at : at + 100] for at in range(0, len(data), 100))

    def put(self, key, body, condition, metadata):
        return self._send("put", key, self._read(body), condition, metadata)

    def copy(self, source, seen, target, condition, metadata, origin=None):
        assert origin is None, "the simulation has one destination"
        return self._send("copy", target, source, seen, condition, metadata)

    def delete(self, key):
        return self._send("delete", key)

    def list(self, prefix):
        listed = self._send("list", prefix)
        self._network.bytes += sum(len(item.key) for item in listed)
        return listed

    def folders(self, prefix):
        return self._send("folders", prefix)

    def unfinished_bytes(self, key):
        return self._send("unfinished_bytes", key)

    def begin(self, key, metadata, *, copying=False):
        return self._send("begin", key)

    def put_part(self, key, upload, number, body):
        return self._send("put_part", key, upload, number, self._read(body), self._origin)

    def copy_part(self, key, upload, number, span):
        return self._send("copy_part", key, upload, number, span)

    def complete(self, key, upload, receipts, condition, metadata):
        return self._send("complete", key, upload, receipts, condition, metadata)

    def discard(self, key):
        return self._send("discard", key)
