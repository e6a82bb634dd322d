"""Files in a checkpoint that have a log's suffix."""

from pathlib import Path

import pytest

from tests.detect.bench import SETTLE, Bench
from tests.support import layouts
from tests.support.cli import Cli

pytestmark = pytest.mark.quick
TABLES = ("dataloader_state.jsonl", "order.csv", "vocab.tsv")


def save(bench: Bench, step: int, tables: tuple[str, ...] = TABLES) -> None:
    bench.do(layouts.torch_save(bench.root / "last/model.pt", step))
    for name in tables:
        bench.put(f"last/{name}", f"{step}\n")
    bench.put("last/DONE")


def test_an_older_save_of_a_reused_name_restores_with_its_own_tables(cli: Cli, tmp_path: Path) -> None:
    ckptsync, last = Cli(cli.scratch, str(tmp_path / "bucket"), started=cli.started), tmp_path / "run/last"
    for step in (1, 2):
        layouts.finish(layouts.torch_save(last / "model.pt", step, step=step))
        for name in (*TABLES, "DONE"):
            (last / name).write_text(str(step))
        ckptsync.sync(last.parent, "--marker", "DONE", "--keep-last", 2)
    restored = ckptsync.restored("--step", 1)
    assert [restored[f"last/{name}"] for name in TABLES] == [b"1"] * 3


def test_a_table_before_a_tracker_belongs_to_the_save(tmp_path: Path) -> None:
    bench = Bench(tmp_path)
    bench.put("iter_0000100/order.csv")
    bench.do(layouts.megatron(tmp_path, 100))
    assert "iter_0000100/order.csv" in bench.save("iter_0000100").files


def test_with_no_marker_the_name_decides(tmp_path: Path) -> None:
    bench = Bench(tmp_path)
    for name in (*TABLES, "optimizer_stats.csv"):
        bench.put(f"step_1/{name}")
    bench.do(layouts.plain_directory(tmp_path, 1))
    assert bench.detect(2 * SETTLE).loose == ("step_1/optimizer_stats.csv", "step_1/order.csv")


@pytest.mark.parametrize("text", ["2\n", "2000\n"])
def test_a_table_that_begins_the_next_save_makes_no_save_of_the_rest(tmp_path: Path, text: str) -> None:
    bench = Bench(tmp_path, markers=("DONE",))
    save(bench, 1)
    bench.commit()
    bench.put("last/order.csv", text)
    assert bench.states(1) == {"last": "unfinished"}
    save(bench, 2)
    assert "last/order.csv" in bench.save("last").files


def test_a_table_that_keeps_growing_is_a_log_from_then_on(tmp_path: Path) -> None:
    bench = Bench(tmp_path, markers=("DONE",))
    save(bench, 1, ("metrics.csv", "timing.csv", "train.log"))
    bench.commit()
    assert bench.committed["last"].files.keys() == {"last/DONE", "last/model.pt", "last/timing.csv"}
    bench.put("last/timing.csv", "1\n2\n")
    bench.detect()
    bench.commit(SETTLE)
    save(bench, 2, ("timing.csv",))
    detected = bench.detect()
    assert [(each.state, each.files) for each in detected.saves] == [
        ("finished", ("last", "last/DONE", "last/model.pt"))
    ]
    assert detected.loose == ("last/metrics.csv", "last/timing.csv", "last/train.log")
