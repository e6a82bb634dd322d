import json
import sys

from ckptsync.settings import Settings

SCRIPT = """
import ckptsync, json, os, sys
run_dir = os.path.abspath("run")
os.chdir("/")
run = ckptsync.RunDir(run_dir)
with run.checkpoint(1) as save:
    (save.path / "state.txt").write_text("1")
save.wait(60)
print(json.dumps(vars(run._settings), default=str))
"""


def test_the_script_has_the_stores_settings_from_any_directory_and_none_of_the_commands_own(cli, tmp_path):
    (tmp_path / "ca.pem").touch()
    (tmp_path / "job.toml").write_text('request-timeout = "7s"\nexclude = ["a,b", "*.mp4"]\nkeep-last = 2\n')
    flags = "--config job.toml --ca-bundle ca.pem --state-dir state --single-writer --retry-for 9"
    own = "--metrics 127.0.0.1:0 --verdict-file verdict --restarts 1 --keep-best loss:min"
    command = ["run", "run", "bucket", *flags.split(), *own.split(), "--", sys.executable, "-c", SCRIPT]

    seen = json.loads(cli.with_env(CKPTSYNC_RETRY_FOR="1").run(*command, cwd=tmp_path).stdout)

    given = {"request_timeout": 7, "single_writer": True, "retry_for": 9}
    assert (given | {"ca_bundle": f"{tmp_path}/ca.pem", "state_dir": f"{tmp_path}/state"}).items() <= seen.items()
    defaults = json.loads(json.dumps(vars(Settings()), default=str))
    assert all(
        seen[name] == defaults[name] for name in ("exclude", "keep_last", "keep_best", "metrics", "verdict_file")
    )
