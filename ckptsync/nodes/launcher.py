"""The node's rank and the number of nodes, from the settings or else from whatever launched the job.

`RANK` and `WORLD_SIZE` are never read: they count processes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Final, NamedTuple

from ckptsync.base.log import log
from ckptsync.errors import UsageError
from ckptsync.settings import Settings

# Above this are SLURM's batch, extern and interactive steps, which run on one node of the job only.
_LAST_ORDINARY_STEP: Final = 0xFFFFFFF0


class _Hint(NamedTuple):
    source: str
    rank: int
    nodes: int | None


def with_place(settings: Settings, env: Mapping[str, str]) -> Settings:
    """The same settings, with `nodes` and `node_rank` both set."""
    nodes, rank, source = settings.nodes, settings.node_rank, "the settings"
    if nodes == 1 and rank is None:
        rank = 0
    if nodes is None or rank is None:
        # A rank with no count, such as a sweep's index in an Indexed Job, does not make a group.
        usable = (hint for hint in _hints(env) if (nodes or hint.nodes or 1) > 1)
        if hint := next(usable, None):
            nodes, rank, source = nodes or hint.nodes, hint.rank if rank is None else rank, hint.source
    nodes = nodes or 1
    if nodes > 1 and rank is None:
        raise UsageError(f"--nodes is {nodes}, and no launcher says which of them this is; give --node-rank")
    if (rank := rank or 0) >= nodes:
        raise UsageError(f"the node rank is {rank} (from {source}), so --nodes must be more than that; it is {nodes}")
    if nodes > 1:
        log.info("one of several nodes", node_rank=rank, nodes=nodes, source=source)
    return replace(settings, nodes=nodes, node_rank=rank)


def _hints(env: Mapping[str, str]) -> Iterator[_Hint]:
    def number(name: str) -> int | None:
        text = env.get(name, "").strip()
        return int(text) if text.isascii() and text.isdigit() and len(text) < 12 else None

    def hint(rank_name: str, nodes: int | None) -> Iterator[_Hint]:
        if (rank := number(rank_name)) is not None:
            yield _Hint(rank_name, rank, nodes)

    yield from hint("GROUP_RANK", number("GROUP_WORLD_SIZE"))
    yield from hint("PET_NODE_RANK", number("PET_NNODES"))
    # In the batch shell one watcher covers a shared filesystem, and would wait for nodes that were never started.
    if (step := number("SLURM_STEP_ID")) is not None and step < _LAST_ORDINARY_STEP:
        yield from hint("SLURM_NODEID", number("SLURM_STEP_NUM_NODES"))
    # Only under `blaunch`, for the same reason.
    hosts = list(dict.fromkeys(env.get("LSB_MCPU_HOSTS", "").split()[::2]))
    if (task := number("LSF_PM_TASKID")) and task <= len(hosts):
        yield _Hint("LSF_PM_TASKID", task - 1, len(hosts))
    yield from hint("JOB_COMPLETION_INDEX", None)
