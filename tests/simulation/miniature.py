"""Shrinks the product's constants, so that a few hundred bytes go up in parts and a short history has pages."""

import random
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from unittest import mock

from annotated_types import Ge

from ckptsync.base import log as logger
from ckptsync.format.documents import Document
from ckptsync.format.manifest import Manifest, Member
from ckptsync.format.messages import Part
from ckptsync.history import heartbeat, pointer_store
from ckptsync.resume import takeover
from ckptsync.sharing import crew
from ckptsync.stores import base
from ckptsync.sync import mender
from ckptsync.upload import loose_store
from ckptsync.workspace import borrowed, same_bytes, workspace
from tests.simulation.trainer import PART_SIZE

PAGE_ENTRIES = 3
WAIT_FOR_A_LIVE_WRITER = 12.0
SECONDS_BETWEEN_CHECKS = 8.0


@cache
def _excludes(patterns, compile_excludes=workspace.compile_excludes):
    return cache(compile_excludes(patterns))


def _remembering_decode():
    """Nodes poll the same few objects over and over, and what is decoded is frozen."""
    decode = lru_cache(256)(Document.decode.__func__)
    return mock.patch.object(Document, "decode", classmethod(decode))


def _allow_blocks_of(size):
    limits = Member.model_fields["block_size"].metadata
    limits[:] = [Ge(size) if isinstance(limit, Ge) else limit for limit in limits]
    for model in (Member, Manifest, Part, same_bytes._Hashes, borrowed.BorrowedFiles):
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
            stack.enter_context(mock.patch.object(pointer_store, "PAGE_ENTRIES", PAGE_ENTRIES))
            stack.enter_context(mock.patch.object(takeover, "LONGEST_WAIT", WAIT_FOR_A_LIVE_WRITER))
            stack.enter_context(mock.patch.object(loose_store, "_LARGEST_SENT_UNASKED", PART_SIZE))
            stack.enter_context(mock.patch.object(mender, "_SECONDS_BETWEEN_CHECKS", SECONDS_BETWEEN_CHECKS))
            stack.enter_context(mock.patch.multiple(crew, _FEWEST_BLOCKS=1, _FEWEST_SECONDS=0))
            _allow_blocks_of(PART_SIZE)
            stack.callback(_allow_blocks_of, real_size)
        yield


@contextmanager
def miniature(seed, on_log, is_shrunk):
    def log(level, event, **fields):
        on_log(level, event, fields)

    levels = {level: partial(log, level) for level in ("debug", "info", "warning", "error")}
    with ExitStack() as stack:
        stack.enter_context(shrunk() if is_shrunk else nullcontext())
        stack.enter_context(mock.patch.object(workspace, "compile_excludes", _excludes))
        stack.enter_context(_remembering_decode())
        stack.enter_context(mock.patch.object(heartbeat, "os", SimpleNamespace(getpid=lambda: 1)))
        stack.enter_context(mock.patch.object(logger, "_OWN", SimpleNamespace(**levels)))
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)  # The retry layer draws its jitter from the global generator.
        yield
