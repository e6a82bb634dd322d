"""A local record of the parts already sent, so that an upload carries on after a restart. Only a cache."""

import json
from contextlib import suppress
from dataclasses import dataclass, field

from ckptsync.disk.files import Disk


@dataclass
class Parts:
    upload: str
    sent: dict[int, tuple[str, str]] = field(default_factory=dict)
    """Each part's hash and receipt, by its number."""


class Journal:
    def __init__(self, disk: Disk, path: str | None = None) -> None:
        """With no `path` it is kept in memory alone."""
        self._disk = disk
        self._path = path
        self._uploads: dict[str, Parts] = {}
        self.marks: dict[str, int] = {}
        """By key, what an upload that began before its file was finished has in its label, for want of an mtime."""
        for line in ((disk.read(path) if path else None) or b"").splitlines():
            with suppress(ValueError, TypeError):  # A kill can tear the last line.
                self._replay(line)

    def parts(self, key: str) -> Parts | None:
        return self._uploads.get(key)

    def began(self, key: str, upload: str) -> Parts:
        self._record([key, upload])
        return self._uploads[key]

    def sent(self, key: str, upload: str, number: int, digest: str, receipt: str) -> None:
        self._record([key, upload, number, digest, receipt])

    def marked(self, key: str, mark: int) -> None:
        self._record({key: mark})

    def _record(self, fields: object) -> None:
        self._replay(line := json.dumps(fields))
        if self._path:
            with suppress(OSError):  # A full disk must not stop the upload that would make it safe to empty.
                self._disk.append(self._path, f"\n{line}".encode())

    def _replay(self, line: str | bytes) -> None:
        fields = json.loads(line)
        if isinstance(fields, dict):
            self.marks |= fields
        else:
            self._apply(*fields)

    def _apply(self, key: str, upload: str, number: int = 0, digest: str = "", receipt: str = "") -> None:
        if key not in self._uploads or self._uploads[key].upload != upload:
            self._uploads[key] = Parts(upload)
        if number:
            self._uploads[key].sent[number] = (digest, receipt)
