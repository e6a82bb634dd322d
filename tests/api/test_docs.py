"""Runs the examples in the pages, in their order."""

import os
import re
import sys
from pathlib import Path

from tests.support.files import safetensors
from tests.support.servers import REPO


def examples(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (REPO / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    return "\n".join(blocks)


def run_in_shell(page, rig, cli):
    for step in (10, 20, 30):
        (rig.run / f"step-{step}.safetensors").write_bytes(safetensors(step, size=1024 * (1 + abs(step - 20))))
        os.utime(rig.run / f"step-{step}.safetensors", (step, step))
    shell = cli.with_env(DEST=rig.bucket.url, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return shell.spawn("sh", "-ec", examples(page, "sh"), cwd=rig.scratch).wait()


def test_api(rig, monkeypatch):
    monkeypatch.chdir(rig.scratch)
    exec(examples("api.md", "python"), {"DEST": rig.bucket.url})
    assert {each.step: each.acks for each in rig.dest.checkpoints()} == {n: {"eval": "done"} for n in (1, 2, 3, 4)}


def test_retention(rig, cli):
    listed = run_in_shell("retention.md", rig, cli).stdout
    assert re.findall(r"^step-\d+", listed, re.MULTILINE) == ["step-20", "step-20"]
    assert rig.steps() == [30]


def test_evaluators(rig, cli):
    listed = run_in_shell("evaluators.md", rig, cli).stdout
    assert listed.split() == [f"step-{step}.safetensors" for step in (10, 20, 30, 20, 20)]
    assert rig.dest.get(20).acks == {"eval": "done", "human": "done"}
