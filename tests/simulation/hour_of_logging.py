"""What an hour of one growing event file costs, at the product's real sizes and defaults, on the simulation's clock.

`python -m tests.simulation.hour_of_logging BYTES` prints it as JSON.
"""

import asyncio
import json
import random
import sys
from collections import Counter
from unittest import mock

from tests.simulation import cluster
from tests.simulation.disk import RUN
from tests.simulation.logs import stored
from tests.simulation.loop import require
from tests.simulation.store import Weather

NAME = "events.out.tfevents.1800000000.host"
_RATE = 300
_TICK = 2


def measure(size, seconds=3600):
    """The first upload is left out, and the drain's is counted."""
    cost, rng = Counter(), random.Random(0)

    async def scenario(sim):
        job = await sim.started()
        volume, bucket = job.machines[0].volume, sim.bucket
        volume.append(path := f"{RUN}/{NAME}", rng.randbytes(size))
        await sim.until(lambda: bucket.stat(NAME), "the first upload")
        volume.on_change = lambda: None  # It is held open.
        requests, sent, written = sim.network.requests.total(), job.pods[0].process.progress.uploaded_bytes, []

        def note(key):
            plain, tail = stored(bucket, NAME)
            if key in bucket.objects:
                cost.update(versions=bucket.stat(key).size, writes=key.endswith(NAME), rewrites=key == NAME)
            for name, length in (("loses", len(plain) + len(tail)), ("trails", len(plain))):
                cost[name] = max(cost[name], next((sim.clock.now - at for at, end in written if end > had[name]), 0))
                had[name] = length

        had, bucket.on_change = dict.fromkeys(("loses", "trails"), size), note
        for _ in range(seconds // _TICK):
            await asyncio.sleep(_TICK)
            volume.append(path, rng.randbytes(_RATE * _TICK))
            written.append((sim.clock.now - _TICK, len(volume.get(path).data)))  # As old as its first byte could be.
        require(await job.drain() == [0], "the drain fails")
        cost["requests"] = sim.network.requests.total() - requests
        cost["sent"] = job.pods[0].process.progress.uploaded_bytes - sent
        bucket.on_change = lambda key: None
        require((await sim.restore())[1][NAME] == volume.get(path).data == bucket.data(NAME), "the log is not whole")

    sim = cluster.Simulation(0)
    sim.is_shrunk, sim.network.weather = False, Weather(latency=0.03)
    with mock.patch.object(cluster, "_LONGEST_RUN", 2 * seconds):
        sim.run(scenario)
    return cost


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
