"""Stops a trainer at an exact point inside a save, for a test to kill it there. No framework is patched.

`TRAINER_FREEZE` holds a `harness.Freeze` as JSON, with the paths of the files through which the two sides signal.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path
from types import FrameType


def before_step(step: int) -> None:
    """At the chosen step, waits for the test's go-ahead, then lies in wait for the next save."""
    time.sleep(float(os.environ.get("TRAINER_PACE", "0")))
    plan = json.loads(os.environ.get("TRAINER_FREEZE", "null"))
    if plan is None or step != plan["step"]:
        return
    Path(plan["waiting"]).touch()
    while not Path(plan["go"]).exists():
        time.sleep(0.01)
    if plan["rank"] == int(os.environ.get("RANK", "0")) and not Path(plan["spared"]).exists():
        _lie_in_wait(**plan)


def _lie_in_wait(call: str, once: str, is_empty: bool, nth: int, run_dir: str, frozen: str, **_: object) -> None:
    def path_is_there() -> bool:
        return any(not is_empty or path.stat().st_size == 0 for path in Path(run_dir).glob(once))

    def on_event(frame: FrameType, event: str, builtin: object) -> None:
        nonlocal nth
        returned = frame.f_code.co_name if event == "return" else event == "c_return" and builtin.__name__
        if returned == call and path_is_there():
            nth -= 1
            if nth <= 0:
                Path(frozen).touch()
                threading.Event().wait()

    threading.setprofile(on_event)
    sys.setprofile(on_event)
