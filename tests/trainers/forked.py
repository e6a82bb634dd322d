"""A trainer that `scripts/forker.py` forks, with as much of `Popen` as the harness uses."""

import atexit
import functools
import json
import select
import subprocess
import sys
import tempfile
from pathlib import Path

_MODULES = (
    "torch._dynamo torch.distributed.checkpoint.state_dict torch.utils.tensorboard torchsnapshot "
    "transformers.trainer transformers.models.gpt2.modeling_gpt2 lightning keras"
)


@functools.cache
def _forker(env: frozenset[tuple[str, str]]) -> subprocess.Popen[bytes]:
    """It ends when its input closes."""
    home = tempfile.TemporaryDirectory()
    atexit.register(home.cleanup)
    own = {"HOME": home.name, "TMPDIR": home.name, "TRAINER_REFUSED_HOSTS": f"{home.name}/refused"}
    command = [sys.executable, Path(__file__).parent / "scripts/forker.py", *_MODULES.split()]
    return subprocess.Popen(command, env=dict(env) | own, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


class Forked:
    def __init__(self, argv: list[str], shared_env: dict[str, str], env: dict[str, str], output: Path) -> None:
        forker = _forker(frozenset(shared_env.items()))
        forker.stdin.write(json.dumps({"argv": argv, "env": env, "output": str(output)}).encode() + b"\n")
        self._answers = forker.stdout
        self.pid, self.returncode = int(self._answers.readline()), None

    def poll(self, timeout: float | None = 0) -> int | None:
        if self.returncode is None and select.select([self._answers], [], [], timeout)[0]:
            self.returncode = int(self._answers.readline())
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if self.poll(timeout) is None:
            raise TimeoutError("the trainer has not ended")
        return self.returncode
