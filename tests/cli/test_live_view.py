"""The live view, on a pseudo-terminal."""

import os
import pty
import re
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from tests.daemon.runs import save_file

HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE = "\x1b[?25l", "\x1b[?25h", "\x1b[2K"


class Terminal:
    def __init__(self, cli, script, *arguments):
        """Runs `script` in a shell that has the terminal, with the ckptsync command as `"$@"`."""
        self._master, self._slave = pty.openpty()
        self._shown = b""
        name = os.ttyname(self._slave)
        # A session's leader gains the first terminal that it opens.
        shell = ("sh", "-c", f"exec <{name} >{name} 2>{name}; {script}", "sh")
        cli = cli.with_env(CKPTSYNC_LOG_FORMAT="text", TERM="xterm", COLUMNS="200").under(*shell)
        self.process = cli.start(*arguments, process_group=None, start_new_session=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while chunk := os.read(self._master, 1 << 16):
                self._shown += chunk

    @property
    def raw(self):
        return self._shown.decode(errors="replace")

    def wait_for(self, pattern):
        self.process.wait_until(lambda: re.search(pattern, re.sub(r"\x1b\[[?\d;]*\w", "", self.raw)), pattern)

    def type(self, keys):
        os.write(self._master, keys)

    def close(self):
        self.process.wait()
        os.close(self._slave)
        self._reader.join()
        os.close(self._master)


def test_it_shows_the_transfer_and_the_lag_and_ctrl_c_leaves_the_verdict_last(cli, local_bucket, tmp_path):
    run = tmp_path / "run"
    terminal = Terminal(cli, 'exec env --default-signal "$@"', "watch", run, local_bucket.url, "--bwlimit", "10k")
    terminal.wait_for(r"all safe \| no checkpoint yet")
    save_file(run, "[bold]step_1.pt", size=20_000)
    terminal.wait_for(r"uploading \[bold\]step_1.pt .* of 20.\d KiB\s+lag \d s \(1 file, 20.\d KiB\)")
    terminal.wait_for(r"all safe \| latest \[bold\]step_1.pt, ")
    assert terminal.raw.rfind(SHOW_CURSOR) > terminal.raw.rfind(HIDE_CURSOR)
    terminal.type(b"\x03")
    terminal.close()
    assert terminal.raw.rstrip().endswith(f"is the latest checkpoint in {local_bucket.url}")


@pytest.mark.parametrize("shell", ["set -m", "set +m"], ids=["with job control", "in a script"])
def test_in_the_background_it_only_logs(cli, local_bucket, tmp_path, shell):
    save_file(tmp_path / "run", "step_1.pt")
    terminal = Terminal(cli, f'{shell}; "$@" & wait $!', "sync", tmp_path / "run", local_bucket.url, "--bwlimit", "2k")
    terminal.close()
    assert "committed" in terminal.raw and ERASE_LINE not in terminal.raw


def test_closing_the_terminal_drains(cli, local_bucket, tmp_path):
    master, slave = pty.openpty()
    name = os.ttyname(slave)
    script = f'exec <{name} >{name} 2>{name}; exec env --default-signal "$@"'
    cli = cli.with_env(CKPTSYNC_LOG_FORMAT="text", TERM="xterm").under("sh", "-c", script, "sh")
    saved = save_file(tmp_path / "run", "step_1.pt")
    arguments = ("watch", tmp_path / "run", local_bucket.url, "--bwlimit", "2k")
    watcher = cli.start(*arguments, process_group=None, start_new_session=True)
    shown = b""
    while b"uploading" not in shown:
        shown += os.read(master, 1 << 16)
    os.close(slave)
    os.close(master)
    watcher.wait(0)
    assert Path(local_bucket.url, "step_1.pt").read_bytes() == saved["step_1.pt"]
