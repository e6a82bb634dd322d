"""The cases. Each runs every tool on the same bytes, checks a restore of what it stored, and gives its rows."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from bench import meter
from bench.coordinator import coordinator
from bench.group import crowd, nodes, rest
from bench.logs import log_hour, log_kill, log_scan
from bench.meter import Cost
from bench.report import OURS, Row, at_least, at_most, no_worse_than, within
from bench.rig import MIB, Rig
from bench.saves import floats, save, scatter, weights, write_slowly
from bench.sharing import sharing
from bench.tools import MARKER, Ckptsync, Peer, Tool

T = TypeVar("T")

_PAUSE_OF_AN_IDLE_LOOP = 5.0
_BUSY_LOOP = "import os\nwhile True:\n    sum(range(200_000))\n    os.write(1, b'.')"


@dataclass(frozen=True)
class Bench:
    rig: Rig
    tools: list[Tool]
    """Ours first."""
    shrink: int

    def sized(self, amount: int) -> int:
        return max(1, amount // self.shrink)

    def each(self, trial: Callable[[Tool, str], T]) -> dict[str, T]:
        """Each tool with a destination of its own."""
        results = {}
        for tool in self.tools:
            with self.rig.bucket() as dest:
                results[tool.name] = trial(tool, dest)
        return results

    def check(self, tool: Tool, dest: str, run: Path) -> None:
        """Peers store plain objects and nothing else, so the first of them reads back for all, to save time."""
        (self.tools[1] if isinstance(tool, Peer) else tool).restore(dest, run)

    def sync(self, run: Path) -> dict[str, Cost]:
        def trial(tool: Tool, dest: str) -> Cost:
            cost = tool.sync(run, dest)
            self.check(tool, dest, run)
            return cost

        return self.each(trial)

    @contextmanager
    def checkpoint(self, size: int, files: int = 4) -> Iterator[Path]:
        """On disk and in the page cache, as a moment after a save."""
        with self.rig.directory() as run:
            save(run, 1, (weights(max(size // files, 4096)) for _ in range(files)))
            os.sync()
            yield run


def _of(results: dict[str, T], figure: Callable[[T], float]) -> dict[str, float]:
    return {name: figure(result) for name, result in results.items()}


def safe(bench: Bench) -> Iterator[Row]:
    data = weights(bench.sized(600 * MIB))

    def trial(tool: Tool, dest: str) -> float:
        with bench.rig.directory() as run:
            with bench.rig.shaped(55 * MIB), tool.watching(run, dest) as when_safe:
                write_slowly(run / "step-1.safetensors", data, 50 * MIB)
                written_at = time.monotonic()
                seconds = when_safe("step-1.safetensors", written_at) - written_at
            bench.check(tool, dest, run)
        return seconds

    yield Row("Time to safe, 600 MiB", "s", bench.each(trial), at_most(2))


def small(bench: Bench) -> Iterator[Row]:
    def trial(tool: Tool, dest: str) -> float:
        seconds = []
        with bench.rig.directory() as run:
            with bench.rig.shaped(55 * MIB), tool.watching(run, dest) as when_safe:
                for step in range(1 + bench.sized(4)):
                    time.sleep(0.7)
                    name, written_at = save(run, step, [weights(MIB // 2), weights(MIB // 2)]), time.monotonic()
                    seconds.append(when_safe(name, written_at) - written_at)
            bench.check(tool, dest, run)
        return statistics.median(seconds)

    yield Row("Time to safe, 1 MiB with a marker", "s", bench.each(trial), at_most(0.5))


def far(bench: Bench) -> Iterator[Row]:
    size, rate = bench.sized(2048 * MIB), 100 * MIB

    def trial(tool: Tool, dest: str) -> Cost:
        with bench.rig.shaped(rate, far=True):
            cost = tool.sync(run, dest)
        bench.check(tool, dest, run)
        return cost

    with bench.checkpoint(size) as run:
        costs = bench.each(trial)
    yield Row("Far link, whole command", "% of link", _of(costs, lambda c: 100 * size / c.seconds / rate), at_least(90))
    yield Row("Far link, while sending", "% of link", _of(costs, lambda c: 100 * c.steady_rate / rate), at_least(90))


def bulk(bench: Bench) -> Iterator[Row]:
    size = bench.sized(2048 * MIB)

    def trial(tool: Tool, dest: str) -> tuple[Cost, Cost]:
        meter.warm_memory(2 * size)
        up = tool.sync(run, dest)
        meter.warm_memory(2 * size)
        return up, tool.restore(dest, run)

    with bench.checkpoint(size) as run:
        rounds = [bench.each(trial) for _ in range(3)]

    def best(figure: Callable[[Cost, Cost], float]) -> dict[str, float]:
        return {name: min(figure(*each[name]) for each in rounds) for name in rounds[0]}

    yield Row("`sync` of 2 GiB", "s", best(lambda up, _: up.seconds), within(1))
    yield Row("`sync` of 2 GiB, CPU", "s", best(lambda up, _: up.cpu), no_worse_than("s5cmd", 0.9))
    yield Row("`sync` of 2 GiB, memory", "MiB", _of(rounds[0], lambda costs: costs[0].mebibytes), at_most(400))
    yield Row("`restore` of 2 GiB", "s", best(lambda _, down: down.seconds), within(1.1))
    yield Row("`restore` of 2 GiB, until on disk", "s", best(lambda _, down: down.seconds + down.write_back))
    yield Row("`restore` of 2 GiB, CPU", "s", best(lambda _, down: down.cpu))


def link(bench: Bench) -> Iterator[Row]:
    """The restore of `bulk`, where the link is the limit and not the cores that the store shares."""
    size = bench.sized(2048 * MIB)

    def trial(tool: Tool, dest: str) -> float:
        tool.sync(run, dest)
        meter.warm_memory(2 * size)
        with bench.rig.shaped_back(300 * MIB):
            return tool.restore(dest, run).seconds

    with bench.checkpoint(size) as run:
        yield Row("`restore` of 2 GiB at 300 MiB/s", "s", bench.each(trial), within(1.1))


def warm(bench: Bench) -> Iterator[Row]:
    """A watcher's second and third saves, sent while they are written. The peers sync the same files afterwards."""
    size, ours = 4 * bench.sized(256 * MIB // 4), bench.tools[0]
    spent = []
    with bench.rig.directory() as run, bench.rig.bucket() as dest:
        with ours.watching(run, dest) as when_safe:
            for step in (1, 2, 3):
                shards = [floats(size) for _ in range(4)]
                before, directory = meter.cpu_seconds(ours.pid), run / f"checkpoint-{step}"
                directory.mkdir()
                for number, shard in enumerate(shards):
                    write_slowly(directory / f"shard-{number}.safetensors", shard, 200 * MIB)
                (directory / MARKER).write_text("done")
                when_safe(directory.name, time.monotonic())
                ours.flush(run)
                spent.append(meter.cpu_seconds(ours.pid) - before)
        ours.restore(dest, run)
        cpu = {OURS: statistics.mean(spent[1:])}
        for peer in bench.tools[1:]:
            with bench.rig.bucket() as theirs:
                cpu[peer.name] = peer.sync(directory, theirs).cpu
    yield Row("A warm watcher's CPU for a GiB of floats", "s", cpu, no_worse_than("s5cmd", 0.7))


def kept(bench: Bench) -> Iterator[Row]:
    """The disk has the save before, which differs in its last 5%."""
    size = max(bench.sized(204 * MIB), 2 * MIB)
    model = weights(size)

    def trial(tool: Tool, dest: str) -> float:
        tool.sync(run, dest)
        with bench.rig.directory() as here:
            save(here, 1, [model])
            is_ours = isinstance(tool, Ckptsync)
            command = tool.resume_command(dest, here) if is_ours else tool.restore_command(dest, here)
            received = meter.measure(bench.rig, command, tool.env).received
            if (here / name / "shard-0.safetensors").read_bytes() != tuned:
                raise RuntimeError(f"what {tool.name} restored is not what was saved")
        return 100 * received / size

    tuned = model[: -(size // 20)] + os.urandom(size // 20)
    with bench.rig.directory() as run:
        name = save(run, 2, [tuned])
        yield Row("`resume` beside a save that shares 95%", "% fetched", bench.each(trial), at_most(15))


def files(bench: Bench) -> Iterator[Row]:
    with bench.rig.directory() as run:
        scatter(run, bench.sized(10_000), 4096)
        costs = bench.sync(run)
    yield Row("`sync` of 10,000 files of 4 KiB", "s", _of(costs, lambda cost: cost.seconds), no_worse_than("rclone"))


def reuse(bench: Bench) -> Iterator[Row]:
    size = bench.sized(204 * MIB)  # It ends in the middle of a block, as most do.
    model, log = weights(size), os.urandom(size // 2).hex().encode()
    tuned = model.copy()
    tuned[-(size // 20) :] = os.urandom(size // 20)

    def trial(tool: Tool, dest: str) -> list[float]:
        def share_sent() -> float:
            return 100 * tool.sync(run, dest).sent / size

        with bench.rig.directory() as run:
            (run / "train.log").write_bytes(log)
            save(run, 1, [model])
            share_sent()
            save(run, 2, [model])
            identical = share_sent()
            save(run, 3, [tuned])
            frozen = share_sent()
            with (run / "train.log").open("ab") as file:
                file.write(b"x" * 1000)
            grown = share_sent()
            bench.check(tool, dest, run)
        return [identical, frozen, grown]

    shares = bench.each(trial)
    # Requests and TLS handshakes are counted too, so "none of its bytes" cannot read as zero.
    yield Row("A file that did not change", "% sent", _of(shares, lambda share: share[0]), at_most(0.1))
    yield Row("A model of which 5% changed", "% sent", _of(shares, lambda share: share[1]), at_most(15))
    yield Row("A log that grew by 1 kB", "% sent", _of(shares, lambda share: share[2]), at_most(15))


def idle(bench: Bench) -> Iterator[Row]:
    """Peers are idle as a loop that syncs, finds nothing to do, and pauses."""
    ours = Ckptsync(bench.rig)
    with bench.rig.directory() as run, bench.rig.bucket() as dest:
        scatter(run, bench.sized(20_000), 64)
        with ours.watching(run, dest):
            ours.flush(run)
            passes = {peer.name: peer.sync(run, dest) for peer in bench.tools[1:]}
            bench.tools[0].restore(dest, run)
            began, before = time.monotonic(), meter.cpu_seconds(ours.pid)
            time.sleep(bench.sized(120))  # Two whole rounds of scans and glances.
            cpu = {OURS: 100 * (meter.cpu_seconds(ours.pid) - before) / (time.monotonic() - began)}
            memory = {OURS: meter.mebibytes(ours.pid)}
    cpu |= _of(passes, lambda cost: 100 * cost.cpu / (cost.seconds + _PAUSE_OF_AN_IDLE_LOOP))
    memory |= _of(passes, lambda cost: cost.mebibytes)
    yield Row("Idle over 20,000 files", "% of a core", cpu, at_most(1))
    yield Row("Idle over 20,000 files, memory", "MiB", memory, at_most(200))


def neighbour(bench: Bench) -> Iterator[Row]:
    """The trainer is busy on every core but one. That one has the store, which in life is on another machine."""
    *trainers_cores, spare = cores = sorted(os.sched_getaffinity(0))
    progress = bench.rig.scratch / "steps"

    def pin_servers(allowed: list[int]) -> None:
        for server in bench.rig.servers:
            for thread in server.threads():
                os.sched_setaffinity(thread.id, allowed)

    def pace(meanwhile: Callable[[], object]) -> list[float]:
        """The trainers' steps, and their CPU time, in a second."""

        def counts() -> tuple[float, float]:
            return progress.stat().st_size, sum(meter.cpu_seconds(trainer.pid) for trainer in trainers)

        began, before = time.monotonic(), counts()
        meanwhile()
        return [(now - then) / (time.monotonic() - began) for then, now in zip(before, counts(), strict=True)]

    def trial(tool: Tool, dest: str) -> list[float]:
        def upload() -> None:
            (staged / name).rename(run / name)
            when_safe(name, time.monotonic())

        with bench.rig.directory() as run:
            before = pace(lambda: time.sleep(bench.sized(4)))
            with bench.rig.shaped(100 * MIB), tool.watching(run, dest) as when_safe:
                beside = pace(upload)
            after = pace(lambda: time.sleep(bench.sized(4)))
            bench.check(tool, dest, run)
            (run / name).rename(staged / name)
        return [
            100 * (1 - 2 * during / (first + last)) for first, during, last in zip(before, beside, after, strict=True)
        ]

    with bench.checkpoint(bench.sized(600 * MIB)) as staged, progress.open("ab") as steps:
        name = next(staged.iterdir()).name
        trainers = [psutil.Popen([sys.executable, "-c", _BUSY_LOOP], stdout=steps) for _ in trainers_cores or cores]
        try:
            for trainer, core in zip(trainers, cores, strict=False):
                trainer.cpu_affinity([core])
            pin_servers([spare])
            slowdowns = bench.each(trial)
        finally:
            pin_servers(cores)
            for trainer in trainers:
                trainer.kill()
                trainer.wait()
    yield Row("A busy trainer during an upload", "% slower", _of(slowdowns, lambda lost: lost[0]), at_most(3))
    yield Row("A busy trainer, CPU time taken from it", "%", _of(slowdowns, lambda lost: lost[1]))


def scaling(bench: Bench) -> Iterator[Row]:
    ours = bench.tools[0]

    def costs(size: int, files: int, checkpoints: int) -> tuple[Cost, Cost]:
        with bench.checkpoint(size, files) as run, bench.rig.bucket() as dest:
            for step in range(2, checkpoints + 1):
                save(run, step, [weights(4096)])
            return ours.sync(run, dest), ours.restore(dest, run)

    size, count, saves = bench.sized(200 * MIB), bench.sized(500), bench.sized(30)
    for what, job in (
        ("bytes", lambda times: (times * size, 1, 1)),
        ("files", lambda times: (0, times * count, 1)),
        ("checkpoints", lambda times: (0, 1, times * saves)),
    ):
        for command, usual, tenfold in zip(("sync", "restore"), costs(*job(1)), costs(*job(10)), strict=True):
            title = f"`{command}` of ten times the {what}"
            yield Row(title, "x time", {OURS: tenfold.seconds / usual.seconds}, at_most(10))
            yield Row(f"{title}, memory", "MiB", {OURS: tenfold.mebibytes}, at_most(400))


CASES = {
    case.__name__: case
    for case in (
        safe,
        nodes,
        small,
        far,
        bulk,
        link,
        warm,
        kept,
        coordinator,
        files,
        neighbour,
        scaling,
        idle,
        log_hour,
        log_kill,
        log_scan,
        rest,
        crowd,
        reuse,
        sharing,
    )
}
