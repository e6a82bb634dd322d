"""Imports the frameworks once, which is most of a trainer's start, then forks a trainer for each line of its input.

It answers with the trainer's process id, and later with its exit code.
"""

import gc
import importlib.util
import json
import os
import runpy
import sys
import tempfile

os.environ["KERAS_BACKEND"] = "torch"
answers = os.dup(1)
os.dup2(2, 1)
gc.disable()
for module in sys.argv[1:]:
    if importlib.util.find_spec(module.partition(".")[0]):
        importlib.import_module(module)
gc.freeze()  # Or each trainer would search, and so copy, all of the frameworks' objects, several times as it exits.
gc.enable()

for line in sys.stdin:
    if pid := os.fork():
        os.setpgid(pid, pid)
        os.write(answers, b"%d\n" % pid)
        os.write(answers, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        continue
    os.setpgid(0, 0)  # Both sides set it, so that neither goes on before it is set.
    job = json.loads(line)
    output = os.open(job["output"], os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.environ.update(job["env"])
    os.chdir(job["env"]["HOME"])
    sys.argv, tempfile.tempdir = job["argv"], None
    runpy.run_path(sys.argv[0], run_name="__main__")
    break
