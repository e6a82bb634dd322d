"""Tries clauses of the store contract on the user's own bucket, each under a scratch prefix that is then removed."""

import asyncio
import itertools
import platform
import shutil
from dataclasses import replace
from importlib.metadata import version
from typing import Final

from ckptsync.base.tasks import each_despite
from ckptsync.stores import key_finder
from ckptsync.stores.base import SCRATCH, StoreError, Transient
from ckptsync.stores.contract.trial import Clause, Trial
from ckptsync.stores.spec import Scheme, StoreSpec
from ckptsync.transfer.client import StoreClient

_SDKS: Final[dict[Scheme, tuple[str, ...]]] = {
    "s3": ("boto3", "botocore"),
    "gs": ("google-cloud-storage", "google-auth"),
    "az": ("azure-storage-blob", "azure-identity"),
    "file": (),
}


def versions(scheme: Scheme) -> str:
    packages = (f"{name} {version(name)}" for name in ("ckptsync", *_SDKS[scheme]))
    return ", ".join([*packages, f"Python {platform.python_version()}", platform.platform()])


class Scratch:
    def __init__(self, client: StoreClient, spec: StoreSpec) -> None:
        self._client = client
        self._find_keys = key_finder(spec)
        # No listing of the run shows what lies there, so a live writer or a reader never meets it.
        self.location = spec.location.below(f"{SCRATCH}doctor-{client.runtime.token()}")
        self._numbers = itertools.count(1)
        self._trials: list[Trial] = []
        self._running: set[asyncio.Future[None]] = set()

    async def hold_to(self, clause: Clause, spec: StoreSpec) -> None:
        async def attempt() -> None:
            trial = Trial(replace(spec, location=self.location.below(str(next(self._numbers)))), self._find_keys)
            self._trials.append(trial)
            # Shielded, so that after Ctrl-C `clear` can wait for its last write.
            self._running.add(running := asyncio.ensure_future(self._client.runtime.offload(lambda: clause(trial))))
            try:
                await asyncio.shield(running)
            except StoreError as error:
                if trial.resent:
                    raise Transient(str(error)) from error
                raise

        await self._client.retrying("doctor", attempt)

    async def clear(self) -> None:
        for trial in self._trials:
            trial.is_over = True
        await asyncio.gather(*self._running, return_exceptions=True)
        trials, self._trials = self._trials, []
        await each_despite(StoreError, trials, lambda trial: self._client.runtime.offload(trial.clear), 4)
        if self.location.scheme == "file":
            shutil.rmtree(self.location.bucket, ignore_errors=True)
