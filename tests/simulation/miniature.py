"""Shrinks the product's constants, so that a few hundred bytes go up in parts and a short history has pages."""

import random
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import structlog
from annotated_types import Ge
from tenacity import AsyncRetrying

from ckptsync import session
from ckptsync.protocol import ledger
from ckptsync.protocol.manifest import Manifest, Member
from ckptsync.stores import base, remote
from ckptsync.stores.base import StoreError
from tests.simulation.trainer import PART_SIZE

PAGE_ENTRIES = 3
_listeners = []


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


def _log(logger, level, fields):
    _listeners[-1](level, fields.pop("event"), fields)
    raise structlog.DropEvent


def _allow_blocks_of(size):
    limits = Member.model_fields["block_size"].metadata
    limits[:] = [Ge(size) if isinstance(limit, Ge) else limit for limit in limits]
    for model in (Member, Manifest):
        model.model_rebuild(force=True)


@contextmanager
def shrunk():
    """Costs milliseconds, so whoever runs many simulations enters it once around them all."""
    if _listeners:
        yield
        return
    real_size = base.MIN_PART_SIZE
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            is_adapter = name.startswith("ckptsync.stores.") and name != "ckptsync.stores.base"
            if name.startswith("ckptsync.") and hasattr(module, "MIN_PART_SIZE") and not is_adapter:
                stack.enter_context(mock.patch.object(module, "MIN_PART_SIZE", PART_SIZE))
        stack.enter_context(mock.patch.object(ledger, "PAGE_ENTRIES", PAGE_ENTRIES))
        stack.enter_context(mock.patch.object(session, "compile_excludes", _excludes))
        stack.enter_context(mock.patch.object(remote, "AsyncRetrying", _retrying))
        _allow_blocks_of(PART_SIZE)
        stack.callback(_allow_blocks_of, real_size)
        stack.callback(structlog.configure, **structlog.get_config())
        structlog.configure(
            processors=[_log], wrapper_class=structlog.make_filtering_bound_logger(0), cache_logger_on_first_use=False
        )
        _listeners.append(lambda *line: None)
        stack.callback(_listeners.pop)
        yield


@contextmanager
def miniature(seed, on_log):
    state = random.getstate()
    random.seed(seed)  # The retry layer draws its jitter from the global generator.
    with shrunk():
        _listeners.append(on_log)
        try:
            yield
        finally:
            _listeners.pop()
            random.setstate(state)
