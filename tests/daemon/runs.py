"""What these tests do to a run directory, and what they read off the machine."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from ckptsync.daemon import flush_requests
from ckptsync.workspace.state import state_root
from tests.support.cli import PATIENCE, Cli, tree
from tests.support.files import dcp_metadata, torch_zip
from tests.support.proxy import Proxy, Reset

MIB = 1 << 20
METRICS = ("--metrics", "127.0.0.1:0")


def slow(*values: object, **options: str) -> object:
    """A case of a parametrized test that is left to the full run."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def save_file(run: Path, name: str, seed: object = 0, size: int = 1024) -> dict[str, bytes]:
    """As `torch.save` does, in place. Gives the save as `tree` would."""
    data = torch_zip((name, seed), size)
    (run / name).parent.mkdir(parents=True, exist_ok=True)
    (run / name).write_bytes(data)
    return {name: data}


def save_shards(run: Path, name: str, seed: object = 0, sizes: tuple[int, ...] = (900, 901)) -> dict[str, bytes]:
    """A distributed checkpoint, its marker last."""
    shards = {f"__{rank}_0.distcp": torch_zip((name, seed, rank), size) for rank, size in enumerate(sizes)}
    files = shards | {".metadata": dcp_metadata({shard: len(data) for shard, data in shards.items()})}
    (run / name).mkdir(parents=True, exist_ok=True)
    for file, data in files.items():
        (run / name / file).write_bytes(data)
    return {f"{name}/{file}": data for file, data in files.items()}


def wipe(run: Path) -> None:
    """The whole disk, with the state that lies beside the run directory."""
    shutil.rmtree(run.parent)
    run.parent.mkdir()


def flush(run: Path) -> None:
    """`ckptsync flush`, without the second that a process takes to start."""
    verdict = flush_requests.ask(state_root(run, None), run, PATIENCE)
    assert verdict.safe, verdict.lines


def mirrored(ckptsync: Cli) -> dict[str, bytes]:
    """What any tool would find in a local destination."""
    return tree(Path(ckptsync.dest), without=".ckptsync")  # A live watcher's files come and go in there.


def pinned(run: Path) -> int:
    """The bytes that pins hold, by the disk's own word."""
    pins = Path(state_root(run, None), "pins")
    while True:
        try:
            return sum(path.stat().st_size for path in pins.rglob("*") if not path.is_dir())
        except FileNotFoundError:
            continue


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def is_part(request) -> bool:
    return "partNumber" in request.query


@contextmanager
def outage(proxy: Proxy) -> Iterator[None]:
    proxy.rule = lambda _: Reset()
    yield
    proxy.heal()
