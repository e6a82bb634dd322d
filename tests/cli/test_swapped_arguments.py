from tests.support.cli import tree
from tests.support.files import torch_zip


def test_a_destination_is_never_taken_for_a_run_directory(cli, tmp_path):
    run, dest = tmp_path / "run", tmp_path / "dest"
    run.mkdir()
    (run / "step_1.pt").write_bytes(torch_zip(1))
    cli.run("sync", run, dest)
    before = tree(run), tree(dest)
    for arguments in (("sync", dest, run), ("resume", dest, run), ("restore", run, dest)):
        assert cli.run(*arguments, code=2).events("are the arguments swapped?")
    assert (tree(run), tree(dest)) == before
