import asyncio

import pytest

from ckptsync.base.tasks import race
from ckptsync.daemon import flush_requests

pytestmark = pytest.mark.quick


def test_a_flush_ends_when_whoever_asked_has_given_up(tmp_path):
    (tmp_path / "flushes").mkdir()
    (request := tmp_path / "flushes/a.request").touch()

    async def scenario():
        ended = asyncio.Event()

        async def flush():
            request.unlink()
            try:
                await asyncio.Future()
            finally:
                ended.set()

        async with asyncio.timeout(30):
            await race(flush_requests.keep_answering(str(tmp_path), flush), ended.wait())
        return ended.is_set()

    assert asyncio.run(scenario())
