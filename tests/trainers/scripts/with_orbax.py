"""Orbax's `CheckpointManager`, saving in the background, with rotation."""

import freezing
import numpy
import orbax.checkpoint as ocp
import toy

run_dir, _ = toy.arguments()
state = {name: numpy.zeros((toy.WIDTH, toy.WIDTH), numpy.float32) for name in ("weights", "momentum")}

with ocp.CheckpointManager(run_dir, options=ocp.CheckpointManagerOptions(max_to_keep=toy.KEEP)) as manager:
    start = manager.latest_step() or 0
    if start:
        state = manager.restore(start, args=ocp.args.StandardRestore(state))
    for step in range(start + 1, toy.STEPS + 1):
        freezing.before_step(step)
        inputs, targets = toy.batch(step)
        momentum = 0.9 * state["momentum"] + inputs.T @ (inputs @ state["weights"] - targets)
        state = {"weights": state["weights"] - 0.001 * momentum, "momentum": momentum}
        if step % toy.SAVE_EVERY == 0:
            manager.save(step, args=ocp.args.StandardSave(state))

toy.report(start, toy.digest([state["weights"]]))
