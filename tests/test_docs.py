"""The manual says what the product does."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import typer.main

from ckptsync.cli.app import application
from tests.support import reference
from tests.support.cli import tree
from tests.support.files import torch_zip
from tests.support.layouts import dcp_into, finish
from tests.support.servers import REPO, missing

PAGES = [*sorted(REPO.glob("*.md")), *sorted((REPO / "docs").glob("*.md"))]


@pytest.mark.quick
def test_the_reference_names_every_command_and_flag():
    text = reference.PAGE.read_text()
    commands = typer.main.get_command(application()).commands
    flags = {flag for command in commands.values() for param in command.params for flag in param.opts if flag[0] == "-"}
    assert {name for name in (*commands, *flags) if not re.search(rf"[` \[]{name}[` \]]", text)} == set()
    assert set(re.findall(r"--[a-z][a-z-]+", text)) - flags <= {
        "--help",
        "--version",
        "--install-completion",
        "--show-completion",
    }


@pytest.mark.quick
def test_the_table_of_settings_is_the_one_that_the_code_gives():
    assert reference.rewritten() == reference.PAGE.read_text(), "run `python -m tests.support.reference`"


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_a_checkpoint_can_be_restored_by_hand_as_the_format_page_says(cli, s3_bucket, tmp_path):
    if not shutil.which("jq"):
        missing("jq")
    ckptsync, run = cli.on(s3_bucket), tmp_path / "run"
    for seed in (1, 2):
        (run / "last").mkdir(parents=True, exist_ok=True)
        (run / "last/extra state.pt").write_bytes(torch_zip(seed, size=9 << 20))
        finish(dcp_into(run / "last", seed))
        ckptsync.sync(run)

    script = re.search(r"```bash\n(.*?)```", (REPO / "docs/format.md").read_text(), re.DOTALL)[1]
    script = script.replace("s3://bucket/prefix", s3_bucket.url)
    # boto3 stands in for the AWS CLI, which cannot be installed beside it; and the blake3 package for b3sum.
    fetch = "import boto3, sys; boto3.client('s3').download_file(*sys.argv[1][5:].split('/', 1), sys.argv[2])"
    script = f'aws() {{ {sys.executable} -c "{fetch}" "$4" "$5"; }}\n{script}'
    b3sum = "import blake3, sys; print(blake3.blake3(sys.stdin.buffer.read()).hexdigest() + '  -')"
    script = f'b3sum() {{ {sys.executable} -c "{b3sum}"; }}\nexport -f b3sum\nexport SHELL=$BASH\n{script}'
    assert ckptsync.spawn("bash", "-c", script, cwd=tmp_path).wait().stderr == ""
    assert tree(Path(tmp_path, "restored")) == tree(run)
