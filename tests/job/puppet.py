"""A trainer that prints each signal that it gets, and otherwise does as its arguments say, in order.

save=N      write step-N.safetensors into $RUN_DIR; step-N-rankK.safetensors on one of several nodes
await=NAME  wait for that signal
gate=PATH   wait until that file exists
sleep=S
exit=N
"""

import json
import os
import signal
import struct
import sys
import time
from pathlib import Path


def checkpoint(step, rank=0):
    header = json.dumps({"w": {"dtype": "U8", "shape": [4096], "data_offsets": [0, 4096]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes([step, rank]) * 2048


def say(line):
    os.write(1, f"{line}\n".encode())


def main():
    received = []

    def note(number, _):
        received.append(signal.Signals(number).name)
        say(f"got {received[-1]}")

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, note)
    say(f"pid {os.getpid()}")
    say(f"from {os.environ.get('CKPTSYNC_RESUME_STEP')}")
    for verb, _, value in (word.partition("=") for word in sys.argv[1:]):
        if verb == "save":
            rank = int(os.environ["CKPTSYNC_NODE_RANK"])
            shard = "" if os.environ["CKPTSYNC_NODES"] == "1" else f"-rank{rank}"
            Path(os.environ["RUN_DIR"], f"step-{value}{shard}.safetensors").write_bytes(checkpoint(int(value), rank))
            say(f"saved {value}")
        elif verb == "sleep":
            time.sleep(float(value))
        elif verb == "exit":
            sys.exit(int(value))
        else:
            while not {"await": value in received, "gate": os.path.exists(value)}[verb]:
                time.sleep(0.01)


if __name__ == "__main__":
    main()
