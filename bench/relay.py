"""A TCP relay that makes a server seem far away: python -m bench.relay HOST PORT UPSTREAM_PORT ROUND_TRIP RATE"""

import asyncio
import sys
import time
from contextlib import suppress

_CHUNK = 256 << 10


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float, rate: float) -> None:
    in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(64)

    async def deliver() -> None:
        while True:
            due, data = await in_flight.get()
            await asyncio.sleep(due - time.monotonic())
            if not data:
                return writer.close()
            writer.write(data)
            with suppress(OSError):
                await writer.drain()

    delivering, free_at = asyncio.create_task(deliver()), 0.0
    with suppress(OSError):
        while data := await reader.read(_CHUNK):
            await in_flight.put((time.monotonic() + delay, data))
            # Up to `delay` of credit, so that a sleep that ends late does not lower the rate.
            free_at = max(free_at, time.monotonic() - delay) + len(data) / rate
            await asyncio.sleep(free_at - time.monotonic())
    await in_flight.put((time.monotonic() + delay, b""))
    await delivering


async def serve(host: str, port: int, upstream: int, round_trip: float, rate: float) -> None:
    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(round_trip)  # TCP's handshake.
        try:
            far_reader, far_writer = await asyncio.open_connection(host, upstream, limit=_CHUNK)
        except ConnectionError:
            writer.close()
            return
        await asyncio.gather(
            _carry(reader, far_writer, round_trip / 2, rate), _carry(far_reader, writer, round_trip / 2, rate)
        )

    await (await asyncio.start_server(relay, host, port, limit=_CHUNK)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), float(sys.argv[5])))
