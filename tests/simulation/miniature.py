"""Shrinks the product's constants, so that a few hundred bytes go up in parts and a short history has pages."""

import random
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from unittest import mock

import structlog
from annotated_types import Ge
from tenacity import AsyncRetrying

from ckptsync import session
from ckptsync.group.messages import Part
from ckptsync.protocol import heartbeat, ledger
from ckptsync.protocol.manifest import Manifest, Member
from ckptsync.stores import base, remote
from ckptsync.stores.base import StoreError
from tests.simulation.trainer import PART_SIZE

PAGE_ENTRIES = 3


@cache
def _excludes(patterns, compile_excludes=session.compile_excludes):
    return cache(compile_excludes(patterns))


def _retrying(**policy):
    """tenacity takes a fifth of a seed's time, so it is brought in only once a first attempt has failed."""

    async def call(attempt, *args):
        try:
            return await attempt(*args)
        except StoreError as error:
            failures = [error]

        async def again():
            if failures:
                raise failures.pop()
            return await attempt(*args)

        return await AsyncRetrying(**policy)(again)

    return call


def _allow_blocks_of(size):
    limits = Member.model_fields["block_size"].metadata
    limits[:] = [Ge(size) if isinstance(limit, Ge) else limit for limit in limits]
    for model in (Member, Manifest, Part):
        model.model_rebuild(force=True)


@contextmanager
def shrunk():
    """Costs milliseconds, so whoever runs many simulations enters it once around them all."""
    real_size = base.MIN_PART_SIZE
    with ExitStack() as stack:
        if real_size != PART_SIZE:
            for name, module in list(sys.modules.items()):
                if name.startswith("ckptsync.") and hasattr(module, "MIN_PART_SIZE"):
                    stack.enter_context(mock.patch.object(module, "MIN_PART_SIZE", PART_SIZE))
            stack.enter_context(mock.patch.object(ledger, "PAGE_ENTRIES", PAGE_ENTRIES))
            _allow_blocks_of(PART_SIZE)
            stack.callback(_allow_blocks_of, real_size)
        yield


@contextmanager
def miniature(seed, on_log, is_shrunk):
    def log(logger, level, fields):
        on_log(level, fields.pop("event"), fields)
        raise structlog.DropEvent

    with ExitStack() as stack:
        stack.enter_context(shrunk() if is_shrunk else nullcontext())
        stack.enter_context(mock.patch.object(session, "compile_excludes", _excludes))
        stack.enter_context(mock.patch.object(remote, "AsyncRetrying", _retrying))
        stack.enter_context(mock.patch.object(heartbeat, "os", SimpleNamespace(getpid=lambda: 1)))
        stack.callback(structlog.configure, **structlog.get_config())
        structlog.configure([log], structlog.make_filtering_bound_logger(0), cache_logger_on_first_use=False)
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)  # The retry layer draws its jitter from the global generator.
        yield
